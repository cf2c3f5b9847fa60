"""Products of 8-bit integers, written in LLVM's own terms so that Python can unroll them.

A step is 64 bytes: four values for each of a tile's 16 rows. There are three forms of the same arithmetic:

- AVX-512 VNNI multiplies unsigned bytes by signed ones. Inputs get an offset of 128, which is taken off again.
- AVX2 does too, but its sums of two saturate. So the weights' signs move onto the inputs.
- The portable form widens to 32 bits, and leaves the rest to LLVM.

Rounded inputs lie in records. One holds a span of each of GROUP tokens, and then their scales.
"""

from functools import reduce
from typing import Any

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
    address,
    emit_call,
    emit_read,
    emit_shuffle,
    emit_splat,
    operation,
)
from tensorbit.pattern import SPAN

GROUP = 8  # tokens that share one unpacking of the weights
RECORD = (GROUP + 1) * SPAN
AHEAD = 4096  # bytes of values to prefetch ahead: the hardware's prefetcher stops at each page
BYTES, WORDS = ir.VectorType(I8, 64), ir.VectorType(I16, 32)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
LEAST = 27 << 23  # the bits of 2^-100, the smallest peak that a span is given
HALVES = range(32), range(32, 64)


def _has_vnni(builder: Any) -> bool:
    return {"+avx512vnni", "+avx512bw"} <= builder.features


def _constant(kind: Any, *values: float) -> Any:
    return ir.Constant(kind, list(values) * (kind.count // len(values)))


def _at(builder: Any, base: Any, offset: int) -> Any:
    return builder.add(base, I64(offset))


def _write(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(at, value.type.as_pointer()), align=1)


def _bf16s(builder: Any, at: Any) -> Any:
    wide = builder.zext(emit_read(builder, at, ir.VectorType(I16, LANES)), INTS)
    return builder.bitcast(builder.shl(wide, _constant(INTS, 16)), FLOATS)


def _shifted(builder: Any, value: Any, left: int, mask: int) -> Any:
    """Shift bytes as 16-bit words, which x86 can, and clear what crossed over."""
    words, count = builder.bitcast(value, WORDS), _constant(WORDS, abs(left))
    moved = builder.shl(words, count) if left > 0 else builder.lshr(words, count)
    return builder.and_(builder.bitcast(moved, BYTES), _constant(BYTES, mask))


def _by_halves(builder: Any, emit: Any, *values: Any) -> Any:
    low, high = (emit(*(emit_shuffle(builder, value, half) for value in values)) for half in HALVES)
    return emit_shuffle(builder, low, range(2 * low.type.count), high)


def _dot(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Each lane of `sums`, plus four products."""
    if _has_vnni(builder):
        operands = (builder.bitcast(value, INTS) for value in (inputs, weights))
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, *operands)
    if "+avx2" in builder.features:

        def half(x: Any, w: Any) -> Any:
            size, signed = (emit_call(builder, "llvm.x86.avx2.psign.b", w.type, value, w) for value in (w, x))
            pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), size, signed)
            return emit_call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, _constant(pairs.type, 1))

        return builder.add(sums, _by_halves(builder, half, inputs, weights))
    for byte in range(4):
        x, w = (
            builder.ashr(builder.shl(builder.bitcast(value, INTS), _constant(INTS, 24 - 8 * byte)), _constant(INTS, 24))
            for value in (inputs, weights)
        )
        sums = builder.add(sums, builder.mul(x, w))
    return sums


def _gathered(builder: Any, at: Any, places: Any) -> Any:
    """For each byte, the one of eight inputs at `at` that `places` names."""
    eight = emit_read(builder, at, ir.VectorType(I64, 1))
    table = builder.bitcast(emit_shuffle(builder, eight, [0] * 8), BYTES)
    if _has_vnni(builder):
        return emit_call(builder, "llvm.x86.avx512.pshuf.b.512", BYTES, table, places)
    if "+avx2" in builder.features:
        return _by_halves(
            builder, lambda a, b: emit_call(builder, "llvm.x86.avx2.pshuf.b", a.type, a, b), table, places
        )
    choices = [emit_shuffle(builder, table, [place, place, place + 4, place + 4] * LANES) for place in range(4)]
    odd, upper = (
        builder.icmp_unsigned("!=", builder.and_(places, _constant(BYTES, bit)), _constant(BYTES, 0)) for bit in (1, 2)
    )
    low, high = (builder.select(odd, choices[pair + 1], choices[pair]) for pair in (0, 2))
    return builder.select(upper, high, low)


def _prefetch(builder: Any, at: Any) -> None:
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(at, I8.as_pointer()), I32(0), I32(3), I32(1))


def _stream(builder: Any, base: Any, span: Any, size: int, ahead: int) -> Any:
    """The address of a span's `size` bytes. Those of `ahead` spans later are asked for."""
    at = builder.add(base, builder.mul(span, I64(size)))
    for line in range(0, size, 64):
        _prefetch(builder, _at(builder, at, ahead * size + line))
    return at


def _weights(builder: Any, at: Any, bits: int, steps: int) -> list[Any]:
    """4-bit values come as 16 times themselves, which keeps their sign."""
    stored = [emit_read(builder, _at(builder, at, 64 * index), BYTES) for index in range(steps * bits // 8)]
    return stored if bits == 8 else [_shifted(builder, both, left, -16) for both in stored for left in (0, 4)]


def _places(builder: Any, at: Any) -> list[Any]:
    stored = [emit_read(builder, _at(builder, at, offset), BYTES) for offset in (0, 64)]
    fields = [_shifted(builder, four, -right, 3) for four in stored for right in range(0, 8, 2)]
    return [builder.or_(field, _constant(BYTES, 0, 0, 4, 4)) for field in fields]


def tile_product(bits: int, sparse: bool, tokens: int) -> Any:
    """A function of ((values, positions, scales), records, spans, out), which leaves 16 sums for each token."""
    steps = 8 if sparse else 16
    size = 8 * steps * bits

    @operation(types.void, types.UniTuple(address, 3), address, types.int64, address)
    def product(builder: Any, tile: Any, records: Any, spans: Any, out: Any) -> None:
        values, positions, scales = cgutils.unpack_tuple(builder, tile)
        totals = [cgutils.alloca_once_value(builder, _constant(FLOATS, 0)) for _ in range(tokens)]
        with cgutils.for_range(builder, spans) as loop:
            weights = _weights(builder, _stream(builder, values, loop.index, size, AHEAD // size), bits, steps)
            places = _places(builder, _stream(builder, positions, loop.index, 128, AHEAD // size)) if sparse else []
            scale = _bf16s(builder, _stream(builder, scales, loop.index, 32, AHEAD // size))
            record, offset = builder.add(records, builder.mul(loop.index, I64(RECORD))), _constant(INTS, 0)
            for step in weights if _has_vnni(builder) else ():
                offset = _dot(builder, offset, _constant(BYTES, -128), step)
            for token, total in enumerate(totals):
                sums = _span_sums(builder, _at(builder, record, token * SPAN), weights, places, offset, tokens == 1)
                unit = emit_splat(builder, emit_read(builder, _at(builder, record, GROUP * SPAN + 4 * token), F32))
                terms = builder.sitofp(sums, FLOATS), builder.fmul(scale, unit), builder.load(total)
                builder.store(emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, *terms), total)
        for token, total in enumerate(totals):
            result = builder.fmul(builder.load(total), _constant(FLOATS, 2.0 ** (bits - 8)))
            _write(builder, _at(builder, out, 64 * token), result)

    return product


def _span_sums(builder: Any, inputs: Any, weights: list[Any], places: list[Any], offset: Any, alone: bool) -> Any:
    """A token that is `alone` would wait for the offset, so it takes that off last."""
    sums = _constant(INTS, 0) if alone else builder.neg(offset)
    for step, weight in enumerate(weights):
        if places:
            x = _gathered(builder, _at(builder, inputs, 8 * step), places[step])
        else:
            x = builder.bitcast(emit_splat(builder, emit_read(builder, _at(builder, inputs, 4 * step), I32)), BYTES)
        sums = _dot(builder, sums, x, weight)
    return builder.sub(sums, offset) if alone else sums


@operation(types.void, address, address, address, types.int64)
def round_span(builder: Any, source: Any, factors: Any, record: Any, token: Any) -> None:
    """Multiply a span of floats by its bf16 factors, and round it into a token's place in a record."""
    parts = [
        builder.fmul(
            emit_read(builder, _at(builder, source, 4 * at), FLOATS), _bf16s(builder, _at(builder, factors, 2 * at))
        )
        for at in range(0, SPAN, LANES)
    ]
    # Without their signs, the bits of floats order as they do, with NaN on top. So NaN reaches the scale.
    sizes = [builder.and_(builder.bitcast(part, INTS), _constant(INTS, 0x7FFFFFFF)) for part in parts]
    top = reduce(lambda a, b: emit_call(builder, "llvm.smax.v16i32", INTS, a, b), sizes, _constant(INTS, LEAST))
    peak = builder.bitcast(emit_call(builder, "llvm.vector.reduce.smax.v16i32", I32, top), F32)
    gain, slot = emit_splat(builder, builder.fdiv(F32(127), peak)), builder.add(record, builder.mul(token, I64(SPAN)))
    rounder = _constant(FLOATS, ROUNDER + 128 * _has_vnni(builder))
    for index, part in enumerate(parts):
        rounded = builder.bitcast(builder.fadd(builder.fmul(part, gain), rounder), INTS)
        _write(builder, _at(builder, slot, LANES * index), builder.trunc(rounded, ir.VectorType(I8, LANES)))
    unit = builder.add(_at(builder, record, GROUP * SPAN), builder.mul(token, I64(4)))
    _write(builder, unit, builder.fmul(peak, F32(1 / 127)))
