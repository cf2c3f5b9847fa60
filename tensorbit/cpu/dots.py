"""Products of 8-bit integers, written in LLVM's own terms so that Python can unroll them for each `Packing`.

A step is 64 bytes: four levels for each of a tile's 16 rows. Every number format is first unpacked into steps.
x86 multiplies only unsigned bytes by signed ones, so there are several forms of the same arithmetic: see `Form`.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorbit.cpu.byte_vectors import (
    BYTES,
    VECTOR_BYTES,
    gathered,
    look_up,
    masked,
    shifted,
    short_dots,
    signed_dot,
    vnni_dot,
)
from tensorbit.cpu.input_records import OFFSET, RECORD, RECORD_SCALES, RECORD_SUMS
from tensorbit.cpu.processor import processor
from tensorbit.cpu.simd import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    address,
    constant,
    emit_call,
    emit_offset,
    emit_prefetch,
    emit_read,
    emit_read_bf16s,
    emit_splat,
    emit_write,
    operation,
)
from tensorbit.pattern import STEP, STRIP, TILE, Packing, Plane

AHEAD = 4096  # bytes of values to prefetch ahead: the hardware's prefetcher stops at each page
POSITION_BYTES = 2 * VECTOR_BYTES  # of a tile's strip
SCALE_BYTES = 2 * TILE  # of a tile's scale group
TOTAL_BYTES = 4 * TILE  # of one token's sums for a tile
INT16_MAX = 2**15 - 1

TokenInputs = Callable[[int], ir.Value]  # reads one token's inputs to a step, given the step's number


class Form(Enum):
    VNNI = auto()  # the inputs are unsigned, by an offset that is taken off again
    SHORT = auto()  # the same without VNNI, for levels so small that several steps add up in 16 bits
    HEIGHTS = auto()  # the levels are unsigned, as heights above the lowest. The inputs' sum makes up for that.
    SIGNED = auto()  # both are signed. Arm has an instruction for that; on x86 it is the slowest.


def _form(packing: Packing) -> Form:
    if processor().vnni:  # with heights, each 2:4 row would need its own sum of inputs
        return Form.VNNI if packing.sparse else Form.HEIGHTS
    if not processor().avx2:
        return Form.SIGNED
    if packing.sparse:
        return Form.SHORT if not packing.codebook and packing.bits < 8 else Form.SIGNED
    return Form.HEIGHTS if max(packing.levels) - min(packing.levels) <= 128 else Form.SIGNED


def input_offset(packing: Packing) -> int:
    """What the products want added to their rounded inputs."""
    return OFFSET if _form(packing) in (Form.VNNI, Form.SHORT) else 0


class ScaleGroup(NamedTuple):
    """A tile's unpacked weights that share a scale, as LLVM values."""

    steps: dict[int, ir.Value]  # the levels of each, by its number in the strip
    scales: ir.Value
    excess: ir.Value  # what the inputs' offset adds to each row's sum


def _levels(builder: ir.IRBuilder, vectors: list[ir.Value], packing: Packing, step: int) -> ir.Value:
    """Unpack one step into bytes: `_gain` times its levels, or their heights."""

    def field(plane: Plane, to_bit: int) -> ir.Value:
        vector, shift = plane.locate(step)
        return masked(builder, shifted(builder, vectors[vector], to_bit - shift), (2**plane.width - 1) << to_bit)

    def codes(to_bit: int) -> ir.Value:
        return reduce(builder.or_, [field(plane, to_bit + plane.low_bit) for plane in packing.planes])

    form = _form(packing)
    if packing.codebook:
        lowest = min(packing.codebook) if form is Form.HEIGHTS else 0
        return look_up(builder, tuple(level - lowest for level in packing.codebook), codes(0))
    if form in (Form.VNNI, Form.SIGNED):
        return codes(8 - packing.bits)
    half = constant(BYTES, 2 ** (packing.bits - 1))
    heights = builder.xor(codes(0), half)
    return heights if form is Form.HEIGHTS else builder.sub(heights, half)


def _gain(packing: Packing) -> int:
    """Where sums have 32 bits from the start, even levels are unpacked into the top of their bytes."""
    on_top = not packing.codebook and _form(packing) in (Form.VNNI, Form.SIGNED)
    return 2 ** (8 - packing.bits) if on_top else 1


def _in_16_bits(steps: dict[int, ir.Value], largest_product: int) -> list[list[int]]:
    """Cut the steps' numbers into runs whose pairs of products add up within 16 bits."""
    at_once = INT16_MAX // (2 * largest_product)
    numbers = list(steps)
    return [numbers[start : start + at_once] for start in range(0, len(numbers), at_once)]


def _short_runs(steps: dict[int, ir.Value], packing: Packing) -> list[list[int]]:
    return _in_16_bits(steps, 255 * 2 ** (packing.bits - 1))


def _excess(builder: ir.IRBuilder, steps: dict[int, ir.Value], packing: Packing) -> ir.Value:
    offsets = constant(BYTES, OFFSET)
    excess = constant(INTS, 0)
    if _form(packing) is Form.VNNI:
        for levels in steps.values():
            excess = vnni_dot(builder, excess, offsets, levels)
    elif _form(packing) is Form.SHORT:
        for run in _short_runs(steps, packing):  # whose levels add up within a byte
            excess = short_dots(builder, excess, [offsets], [reduce(builder.add, [steps[step] for step in run])])
    return excess


def _nth(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, size: int) -> ir.Value:
    """The address of an item in an array of items of `size` bytes."""
    return builder.add(base, builder.mul(index, I64(size)))


def _stream(builder: ir.IRBuilder, base: ir.Value, strip: ir.Value, size: int, ahead: int) -> ir.Value:
    """The address of a strip's `size` bytes. Those of `ahead` strips later are prefetched."""
    at = _nth(builder, base, strip, size)
    for line in range(0, size, VECTOR_BYTES):
        emit_prefetch(builder, emit_offset(builder, at, ahead * size + line))
    return at


def _read_vectors(builder: ir.IRBuilder, at: ir.Value, count: int) -> list[ir.Value]:
    return [emit_read(builder, emit_offset(builder, at, VECTOR_BYTES * index), BYTES) for index in range(count)]


def _positions(builder: ir.IRBuilder, at: ir.Value) -> list[ir.Value]:
    """For each step of a 2:4 strip, which of its eight columns each level belongs to."""
    second_group = constant(BYTES, 0, 0, 4, 4)
    return [
        builder.or_(masked(builder, shifted(builder, vector, -shift), 3), second_group)
        for vector in _read_vectors(builder, at, 2)
        for shift in (0, 2, 4, 6)
    ]


def _scale_groups(builder: ir.IRBuilder, packing: Packing, values: ir.Value, scales: ir.Value) -> list[ScaleGroup]:
    """Unpack a strip, from the addresses of its values and scales."""
    vectors = _read_vectors(builder, values, packing.vectors)
    length = packing.steps // packing.groups
    scale_groups = []
    for index in range(packing.groups):
        steps = {step: _levels(builder, vectors, packing, step) for step in range(index * length, (index + 1) * length)}
        own_scales = emit_read_bf16s(builder, emit_offset(builder, scales, index * SCALE_BYTES))
        scale_groups.append(ScaleGroup(steps, own_scales, _excess(builder, steps, packing)))
    return scale_groups


def _step_inputs(builder: ir.IRBuilder, inputs: ir.Value, positions: list[ir.Value], step: int) -> ir.Value:
    """The input that each level of a step meets, from the address of a token's strip."""
    if positions:
        return gathered(builder, emit_offset(builder, inputs, 2 * STEP * step), positions[step])
    four = emit_read(builder, emit_offset(builder, inputs, STEP * step), I32)
    return builder.bitcast(emit_splat(builder, four), BYTES)


def _vnni_sums(
    builder: ir.IRBuilder, inputs: list[TokenInputs], starts: list[ir.Value], scale_group: ScaleGroup, form: Form
) -> list[ir.Value]:
    """Add to each token's sum for each row. The tokens take turns, since each dot must wait for the one before it."""
    sums = list(starts)
    for step, levels in scale_group.steps.items():
        for token, own_inputs in enumerate(inputs):
            unsigned, signed = (levels, own_inputs(step)) if form is Form.HEIGHTS else (own_inputs(step), levels)
            sums[token] = vnni_dot(builder, sums[token], unsigned, signed)
    return sums


def _level_sums(
    builder: ir.IRBuilder, inputs: TokenInputs, scale_group: ScaleGroup, packing: Packing, alone: bool
) -> ir.Value:
    """One token's sums without VNNI. If it is `alone`, it takes the excess off last, and so does not wait for it."""
    sums = constant(INTS, 0) if alone else builder.neg(scale_group.excess)
    if _form(packing) is Form.SHORT:
        for run in _short_runs(scale_group.steps, packing):
            sums = short_dots(builder, sums, [inputs(step) for step in run], [scale_group.steps[step] for step in run])
    else:
        for step, levels in scale_group.steps.items():
            sums = signed_dot(builder, sums, inputs(step), levels)
    return builder.sub(sums, scale_group.excess) if alone else sums


def _lowest_sums(builder: ir.IRBuilder, half_sums: ir.Value, scale_group: ScaleGroup, packing: Packing) -> ir.Value:
    """What heights leave out: sum(level * input) = lowest * sum(input) + sum(height * input)."""
    halves = sorted({2 * step // packing.steps for step in scale_group.steps})
    input_sums = [builder.sext(emit_read(builder, emit_offset(builder, half_sums, 2 * x), I16), I32) for x in halves]
    return emit_splat(builder, builder.mul(reduce(builder.add, input_sums), I32(min(packing.levels))))


def _height_sums(
    builder: ir.IRBuilder, inputs: TokenInputs, sums: ir.Value, scale_group: ScaleGroup, packing: Packing
) -> ir.Value:
    """Add one token's products with heights to `sums`, without VNNI."""
    for run in _in_16_bits(scale_group.steps, 127 * (max(packing.levels) - min(packing.levels))):
        sums = short_dots(builder, sums, [scale_group.steps[step] for step in run], [inputs(step) for step in run])
    return sums


def _group_sums(
    builder: ir.IRBuilder,
    record: ir.Value,
    tokens: int,
    scale_group: ScaleGroup,
    positions: list[ir.Value],
    packing: Packing,
) -> Iterator[ir.Value]:
    """The integer sums of each of a record's tokens."""
    form = _form(packing)
    strips = [emit_offset(builder, record, token * STRIP) for token in range(tokens)]
    inputs: list[TokenInputs] = [partial(_step_inputs, builder, strip, positions) for strip in strips]

    def lowest_sums(token: int) -> ir.Value:
        return _lowest_sums(builder, emit_offset(builder, record, RECORD_SUMS + 4 * token), scale_group, packing)

    if form is Form.VNNI:  # the excess comes off last, so that no dot waits for it
        for sums in _vnni_sums(builder, inputs, [constant(INTS, 0)] * tokens, scale_group, form):
            yield builder.sub(sums, scale_group.excess)
    elif processor().vnni:
        yield from _vnni_sums(builder, inputs, [lowest_sums(token) for token in range(tokens)], scale_group, form)
    else:  # there are too few registers for more than one token at a time
        for token, own_inputs in enumerate(inputs):
            if form is Form.HEIGHTS:
                yield _height_sums(builder, own_inputs, lowest_sums(token), scale_group, packing)
            else:
                yield _level_sums(builder, own_inputs, scale_group, packing, alone=tokens == 1)


def _add_scaled(
    builder: ir.IRBuilder, total: ir.Value, sums: ir.Value, scale_group: ScaleGroup, input_scale: ir.Value
) -> None:
    """Add a scale group's sums, times both scales, to the floats at `total`."""
    scale = builder.fmul(scale_group.scales, emit_splat(builder, input_scale))
    terms = builder.sitofp(sums, FLOATS), scale, emit_read(builder, total, FLOATS)
    emit_write(builder, total, emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, *terms))


def tile_product(packing: Packing, tokens: int) -> Any:
    """A function of ((values, positions, scales), (records, their stride), (groups, strips), out).

    It leaves 16 sums for each token. Each strip of weights is unpacked once, and then meets the first `tokens`
    tokens of every group's record.
    """
    value_bytes = packing.vectors * VECTOR_BYTES
    ahead = AHEAD // value_bytes

    @operation(
        types.void, types.UniTuple(address, 3), types.UniTuple(address, 2), types.UniTuple(types.int64, 2), address
    )
    def product(builder: ir.IRBuilder, tile: ir.Value, records: ir.Value, shape: ir.Value, out: ir.Value) -> None:
        tile_values, tile_positions, tile_scales = cgutils.unpack_tuple(builder, tile)
        first_record, record_stride = cgutils.unpack_tuple(builder, records)
        groups, strips = cgutils.unpack_tuple(builder, shape)
        all_tokens = builder.mul(groups, I64(tokens))
        with cgutils.for_range(builder, all_tokens) as each:
            emit_write(builder, _nth(builder, out, each.index, TOTAL_BYTES), constant(FLOATS, 0))

        with cgutils.for_range(builder, strips) as strip:
            values = _stream(builder, tile_values, strip.index, value_bytes, ahead)
            scales = _stream(builder, tile_scales, strip.index, packing.groups * SCALE_BYTES, ahead)
            scale_groups = _scale_groups(builder, packing, values, scales)
            positions = []
            if packing.sparse:
                positions = _positions(builder, _stream(builder, tile_positions, strip.index, POSITION_BYTES, ahead))
            strip_records = builder.add(first_record, builder.mul(strip.index, record_stride))
            with cgutils.for_range(builder, groups) as group:
                record = _nth(builder, strip_records, group.index, RECORD)
                totals = _nth(builder, out, group.index, tokens * TOTAL_BYTES)
                for scale_group in scale_groups:
                    for token, sums in enumerate(_group_sums(builder, record, tokens, scale_group, positions, packing)):
                        input_scale = emit_read(builder, emit_offset(builder, record, RECORD_SCALES + 4 * token), F32)
                        _add_scaled(
                            builder, emit_offset(builder, totals, token * TOTAL_BYTES), sums, scale_group, input_scale
                        )

        with cgutils.for_range(builder, all_tokens) as each:
            total = _nth(builder, out, each.index, TOTAL_BYTES)
            result = builder.fmul(emit_read(builder, total, FLOATS), constant(FLOATS, 1 / _gain(packing)))
            emit_write(builder, total, result)

    return product
