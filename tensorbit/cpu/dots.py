"""Products of 8-bit integers, written in LLVM's own terms so that Python can unroll them for each `Packing`.

A step is 64 bytes: four levels for each of a tile's 16 rows. Every number format is first unpacked into steps.
Then there are three forms of the same arithmetic:

- AVX-512 VNNI multiplies unsigned bytes by signed ones. Inputs get an offset of 128, which is taken off again.
- AVX2 does too, but its sums of two saturate. So the weights' signs move onto the inputs. Or, which is faster,
  dense levels that lie within 128 of each other count up from the lowest, and the inputs' sum makes up for that.
- The portable form widens to 32 bits, and leaves the rest to LLVM.

Rounded inputs lie in records. One holds a strip of each of GROUP tokens, then their scales, and then for AVX2
the sum of each half of each strip.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorbit.cpu.simd import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    ROUNDER,
    address,
    emit_call,
    emit_prefetch,
    emit_read,
    emit_read_bf16s,
    emit_shuffle,
    emit_splat,
    emit_write,
    operation,
)
from tensorbit.pattern import STEP, STRIP, TILE, Packing, Plane

GROUP = 8  # tokens that share one unpacking of the weights
RECORD = (GROUP + 1) * STRIP
RECORD_SCALES = GROUP * STRIP  # where they start: an fp32 for each token
RECORD_SUMS = RECORD_SCALES + 4 * GROUP  # two int16 for each token
AHEAD = 4096  # bytes of values to prefetch ahead: the hardware's prefetcher stops at each page
VECTOR_BYTES = TILE * STEP
POSITION_BYTES = 2 * VECTOR_BYTES  # of a tile's strip
SCALE_BYTES = 2 * TILE  # of a tile's span
BYTES = ir.VectorType(I8, VECTOR_BYTES)
WORDS = ir.VectorType(I16, VECTOR_BYTES // 2)
LEAST_PEAK = 27 << 23  # the bits of 2^-100, the smallest peak that a strip of inputs is given


class Span(NamedTuple):
    """A tile's unpacked weights that share a scale, as LLVM values."""

    steps: dict[int, ir.Value]  # the levels of each, by its number in the strip
    scales: ir.Value
    excess: ir.Value  # what the inputs' offset adds to each row's sum


def _has_vnni(builder: ir.IRBuilder) -> bool:
    return {"+avx512vnni", "+avx512bw"} <= builder.features


def _has_avx2(builder: ir.IRBuilder) -> bool:
    """Whether the AVX2 form is the best that the processor has."""
    return "+avx2" in builder.features and not _has_vnni(builder)


def _counts_up(builder: ir.IRBuilder, packing: Packing) -> bool:
    """Whether levels are unpacked unsigned, less the lowest. At 2:4, each row would need its own sum of inputs."""
    return _has_avx2(builder) and not packing.sparse and max(packing.levels) - min(packing.levels) <= 128


def _constant(kind: ir.VectorType, *values: float) -> ir.Value:
    """A vector that repeats the values."""
    return ir.Constant(kind, list(values) * (kind.count // len(values)))


def _at(builder: ir.IRBuilder, base: ir.Value, offset: int) -> ir.Value:
    return builder.add(base, I64(offset))


def _shifted(builder: ir.IRBuilder, value: ir.Value, left: int) -> ir.Value:
    """Shift bytes as 16-bit words, which x86 can. So bits cross over from a neighbour."""
    words = builder.bitcast(value, WORDS)
    count = _constant(WORDS, abs(left))
    moved = builder.shl(words, count) if left > 0 else builder.lshr(words, count)
    return builder.bitcast(moved, BYTES)


def _masked(builder: ir.IRBuilder, value: ir.Value, mask: int) -> ir.Value:
    return builder.and_(value, _constant(BYTES, mask))


def _by_halves(builder: ir.IRBuilder, emit: Callable[..., ir.Value], *values: ir.Value) -> ir.Value:
    """Apply an AVX2 instruction to each half of 64-byte vectors."""
    count = values[0].type.count
    low = emit(*(emit_shuffle(builder, value, range(count // 2)) for value in values))
    high = emit(*(emit_shuffle(builder, value, range(count // 2, count)) for value in values))
    return emit_shuffle(builder, low, range(2 * low.type.count), high)


def _signed_bytes(builder: ir.IRBuilder, value: ir.Value, byte: int) -> ir.Value:
    """One byte of each 32-bit lane, widened."""
    on_top = builder.shl(builder.bitcast(value, INTS), _constant(INTS, 24 - 8 * byte))
    return builder.ashr(on_top, _constant(INTS, 24))


def _dot(builder: ir.IRBuilder, sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
    """Each lane of `sums`, plus four products."""
    if _has_vnni(builder):
        operands = builder.bitcast(inputs, INTS), builder.bitcast(weights, INTS)
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, *operands)
    if _has_avx2(builder):

        def half(inputs: ir.Value, weights: ir.Value) -> ir.Value:
            # A pair is at most 2 * 128 * 127, so it does not saturate.
            magnitudes = emit_call(builder, "llvm.x86.avx2.psign.b", weights.type, weights, weights)
            signed = emit_call(builder, "llvm.x86.avx2.psign.b", weights.type, inputs, weights)
            pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), magnitudes, signed)
            return emit_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, _constant(pairs.type, 1))

        return builder.add(sums, _by_halves(builder, half, inputs, weights))
    for byte in range(STEP):
        products = builder.mul(_signed_bytes(builder, inputs, byte), _signed_bytes(builder, weights, byte))
        sums = builder.add(sums, products)
    return sums


def _unsigned_dots(builder: ir.IRBuilder, sums: ir.Value, inputs: list[ir.Value], weights: list[ir.Value]) -> ir.Value:
    """`_dot` on AVX2, for several steps of unsigned weights whose pairs of products add up within 16 bits."""

    def multiply(weights: ir.Value, inputs: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights, inputs)

    def widen(pairs: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, _constant(pairs.type, 1))

    pairs = [_by_halves(builder, multiply, *operands) for operands in zip(weights, inputs, strict=True)]
    return builder.add(sums, _by_halves(builder, widen, reduce(builder.add, pairs)))


def _shuffle_bytes(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    """x86's byte shuffle: table[index], where the table repeats every 16 bytes and each index is under 16."""
    if _has_vnni(builder):
        return emit_call(builder, "llvm.x86.avx512.pshuf.b.512", BYTES, table, indices)

    def half(table: ir.Value, indices: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, indices)

    return _by_halves(builder, half, table, indices)


def _gathered(builder: ir.IRBuilder, at: ir.Value, positions: ir.Value) -> ir.Value:
    """For each byte, the one of eight inputs at `at` that `positions` names."""
    eight = emit_read(builder, at, ir.VectorType(I64, 1))
    table = builder.bitcast(emit_shuffle(builder, eight, [0] * 8), BYTES)
    if _has_vnni(builder) or _has_avx2(builder):
        return _shuffle_bytes(builder, table, positions)
    choices = [emit_shuffle(builder, table, [column, column, column + 4, column + 4] * LANES) for column in range(4)]
    odd = builder.icmp_unsigned("!=", _masked(builder, positions, 1), _constant(BYTES, 0))
    upper = builder.icmp_unsigned("!=", _masked(builder, positions, 2), _constant(BYTES, 0))
    low = builder.select(odd, choices[1], choices[0])
    high = builder.select(odd, choices[3], choices[2])
    return builder.select(upper, high, low)


def _look_up_portably(builder: ir.IRBuilder, table: tuple[int, ...], codes: ir.Value) -> ir.Value:
    """table[code], a byte at a time."""
    entries = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(I8, len(table)), table))
    result = cgutils.alloca_once_value(builder, codes)
    with cgutils.for_range(builder, I64(VECTOR_BYTES)) as loop:
        byte = builder.gep(builder.bitcast(result, I8.as_pointer()), [loop.index])
        code = builder.zext(builder.load(byte), I64)
        builder.store(builder.load(builder.gep(entries, [I64(0), code])), byte)
    return builder.load(result)


def _levels(builder: ir.IRBuilder, vectors: list[ir.Value], packing: Packing, step: int) -> ir.Value:
    """Unpack one step into bytes: `_gain` times its levels, or their heights above the lowest if it `_counts_up`."""

    def moved(plane: Plane, to_bit: int) -> ir.Value:
        vector, shift = plane.locate(step)
        return _shifted(builder, vectors[vector], to_bit - shift)

    def field(plane: Plane, to_bit: int) -> ir.Value:
        return _masked(builder, moved(plane, to_bit), (2**plane.width - 1) << to_bit)

    def codes(to_bit: int) -> ir.Value:
        return reduce(builder.or_, [field(plane, to_bit + plane.low_bit) for plane in packing.planes])

    table = packing.table
    if _counts_up(builder, packing):
        if not table:
            return builder.xor(codes(0), _constant(BYTES, 2 ** (packing.bits - 1)))
        table = tuple(level - min(table) for level in table)
    if not table:
        return codes(8 - packing.bits)
    if not (_has_vnni(builder) or _has_avx2(builder)):
        return _look_up_portably(builder, table, codes(0))
    if len(table) <= 16:
        return _shuffle_bytes(builder, _constant(BYTES, *table), codes(0))
    # Four bits look up a level in each half of the table. The fifth, as a sign, chooses between them.
    low_plane, high_plane = packing.planes
    indices = field(low_plane, 0)
    lower = _shuffle_bytes(builder, _constant(BYTES, *table[:16]), indices)
    upper = _shuffle_bytes(builder, _constant(BYTES, *table[16:]), indices)
    is_upper = builder.icmp_signed("<", moved(high_plane, 7), _constant(BYTES, 0))
    return builder.select(is_upper, upper, lower)


def _gain(builder: ir.IRBuilder, packing: Packing) -> int:
    """Even levels that keep their signs are unpacked into the top of their bytes."""
    return 1 if packing.table or _counts_up(builder, packing) else 2 ** (8 - packing.bits)


def _stream(builder: ir.IRBuilder, base: ir.Value, strip: ir.Value, size: int, ahead: int) -> ir.Value:
    """The address of a strip's `size` bytes. Those of `ahead` strips later are prefetched."""
    at = builder.add(base, builder.mul(strip, I64(size)))
    for line in range(0, size, VECTOR_BYTES):
        emit_prefetch(builder, _at(builder, at, ahead * size + line))
    return at


def _read_vectors(builder: ir.IRBuilder, at: ir.Value, count: int) -> list[ir.Value]:
    return [emit_read(builder, _at(builder, at, VECTOR_BYTES * index), BYTES) for index in range(count)]


def _positions(builder: ir.IRBuilder, at: ir.Value) -> list[ir.Value]:
    """For each step of a 2:4 strip, which of its eight columns each level belongs to."""
    second_group = _constant(BYTES, 0, 0, 4, 4)
    return [
        builder.or_(_masked(builder, _shifted(builder, vector, -shift), 3), second_group)
        for vector in _read_vectors(builder, at, 2)
        for shift in (0, 2, 4, 6)
    ]


def _spans(builder: ir.IRBuilder, packing: Packing, values: ir.Value, scales: ir.Value) -> list[Span]:
    """Unpack a strip, from the addresses of its values and scales."""
    vectors = _read_vectors(builder, values, packing.vectors)
    length = packing.steps // packing.spans
    spans = []
    for index in range(packing.spans):
        steps = {step: _levels(builder, vectors, packing, step) for step in range(index * length, (index + 1) * length)}
        excess = _constant(INTS, 0)
        if _has_vnni(builder):
            for levels in steps.values():
                excess = _dot(builder, excess, _constant(BYTES, 128), levels)
        spans.append(Span(steps, emit_read_bf16s(builder, _at(builder, scales, index * SCALE_BYTES)), excess))
    return spans


def _step_inputs(builder: ir.IRBuilder, inputs: ir.Value, step: int, positions: list[ir.Value]) -> ir.Value:
    """The input that each level of a step meets, from the address of a token's strip."""
    if positions:
        return _gathered(builder, _at(builder, inputs, 2 * STEP * step), positions[step])
    four = emit_read(builder, _at(builder, inputs, STEP * step), I32)
    return builder.bitcast(emit_splat(builder, four), BYTES)


def _signed_sums(
    builder: ir.IRBuilder, inputs: ir.Value, span: Span, positions: list[ir.Value], alone: bool
) -> ir.Value:
    """One token's sum for each row. A token that is `alone` would wait for the excess, so it takes that off last."""
    sums = _constant(INTS, 0) if alone else builder.neg(span.excess)
    for step, levels in span.steps.items():
        sums = _dot(builder, sums, _step_inputs(builder, inputs, step, positions), levels)
    return builder.sub(sums, span.excess) if alone else sums


def _unsigned_sums(
    builder: ir.IRBuilder, inputs: ir.Value, half_sums: ir.Value, span: Span, packing: Packing
) -> ir.Value:
    """The same, for levels that count up: sum(level * input) = lowest * sum(input) + sum(height * input)."""
    lowest = min(packing.levels)
    steps = list(span.steps)
    halves = sorted({2 * step // packing.steps for step in steps})
    input_sums = [builder.sext(emit_read(builder, _at(builder, half_sums, 2 * half), I16), I32) for half in halves]
    sums = emit_splat(builder, builder.mul(reduce(builder.add, input_sums), I32(lowest)))
    largest_pair = 2 * 127 * (max(packing.levels) - lowest)
    at_once = (2**15 - 1) // largest_pair
    for start in range(0, len(steps), at_once):
        some = steps[start : start + at_once]
        step_inputs = [_step_inputs(builder, inputs, step, []) for step in some]
        sums = _unsigned_dots(builder, sums, step_inputs, [span.steps[step] for step in some])
    return sums


def tile_product(packing: Packing, tokens: int) -> Any:
    """A function of ((values, positions, scales), records, strips, out), which leaves 16 sums for each token."""
    value_bytes = packing.vectors * VECTOR_BYTES
    ahead = AHEAD // value_bytes

    @operation(types.void, types.UniTuple(address, 3), address, types.int64, address)
    def product(builder: ir.IRBuilder, tile: ir.Value, records: ir.Value, strips: ir.Value, out: ir.Value) -> None:
        tile_values, tile_positions, tile_scales = cgutils.unpack_tuple(builder, tile)
        totals = [cgutils.alloca_once_value(builder, _constant(FLOATS, 0)) for _ in range(tokens)]
        with cgutils.for_range(builder, strips) as loop:
            values = _stream(builder, tile_values, loop.index, value_bytes, ahead)
            scales = _stream(builder, tile_scales, loop.index, packing.spans * SCALE_BYTES, ahead)
            spans = _spans(builder, packing, values, scales)
            positions = []
            if packing.sparse:
                positions = _positions(builder, _stream(builder, tile_positions, loop.index, POSITION_BYTES, ahead))
            record = builder.add(records, builder.mul(loop.index, I64(RECORD)))
            for token, total in enumerate(totals):
                inputs = _at(builder, record, token * STRIP)
                half_sums = _at(builder, record, RECORD_SUMS + 4 * token)
                for span in spans:
                    if _counts_up(builder, packing):
                        sums = _unsigned_sums(builder, inputs, half_sums, span, packing)
                    else:
                        sums = _signed_sums(builder, inputs, span, positions, alone=tokens == 1)
                    input_scale = emit_read(builder, _at(builder, record, RECORD_SCALES + 4 * token), F32)
                    scale = builder.fmul(span.scales, emit_splat(builder, input_scale))
                    terms = builder.sitofp(sums, FLOATS), scale, builder.load(total)
                    builder.store(emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, *terms), total)
        for token, total in enumerate(totals):
            result = builder.fmul(builder.load(total), _constant(FLOATS, 1 / _gain(builder, packing)))
            emit_write(builder, _at(builder, out, 4 * TILE * token), result)

    return product


def _peak(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """The largest magnitude. Without their signs, the bits of floats order as they do, so NaN comes out on top."""
    top = _constant(INTS, LEAST_PEAK)
    for floats in vectors:
        magnitudes = builder.and_(builder.bitcast(floats, INTS), _constant(INTS, 0x7FFFFFFF))
        top = emit_call(builder, "llvm.smax.v16i32", INTS, top, magnitudes)
    return builder.bitcast(emit_call(builder, "llvm.vector.reduce.smax.v16i32", I32, top), F32)


@operation(types.void, address, address, address, types.int64)
def round_strip(builder: ir.IRBuilder, source: ir.Value, factors: ir.Value, record: ir.Value, token: ir.Value) -> None:
    """Multiply a strip of floats by its bf16 factors, and round it into a token's slot in a record."""
    vectors = []
    for column in range(0, STRIP, LANES):
        inputs = emit_read(builder, _at(builder, source, 4 * column), FLOATS)
        vectors.append(builder.fmul(inputs, emit_read_bf16s(builder, _at(builder, factors, 2 * column))))
    peak = _peak(builder, vectors)
    gain = emit_splat(builder, builder.fdiv(F32(127), peak))
    offset = 128 if _has_vnni(builder) else 0
    slot = builder.add(record, builder.mul(token, I64(STRIP)))
    integers = []
    for index, floats in enumerate(vectors):
        rounded = builder.bitcast(builder.fadd(builder.fmul(floats, gain), _constant(FLOATS, ROUNDER + offset)), INTS)
        emit_write(builder, _at(builder, slot, LANES * index), builder.trunc(rounded, ir.VectorType(I8, LANES)))
        integers.append(rounded)
    token_fields = builder.add(record, builder.mul(token, I64(4)))
    emit_write(builder, _at(builder, token_fields, RECORD_SCALES), builder.fmul(peak, F32(1 / 127)))
    if _has_avx2(builder):
        for half in range(2):  # the bits of ROUNDER all lie above the low 16
            lanes = builder.add(integers[2 * half], integers[2 * half + 1])
            total = emit_call(builder, "llvm.vector.reduce.add.v16i32", I32, lanes)
            emit_write(builder, _at(builder, token_fields, RECORD_SUMS + 2 * half), builder.trunc(total, I16))
