"""The inner loops for weights that are floats, in LLVM's own terms so that Python can unroll them for each pattern.

Each adds up a token's products in one order, however many tokens it takes. So a result does not depend on its batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorbit.cpu.processor import processor
from tensorbit.cpu.simd import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    LINE,
    address,
    constant,
    emit_call,
    emit_in_parts,
    emit_join,
    emit_offset,
    emit_prefetch,
    emit_read,
    emit_shuffle,
    emit_write,
    operation,
)
from tensorbit.dtypes import itemsize
from tensorbit.pattern import TILE, Pattern

AHEAD = 2048  # bytes to prefetch ahead: the hardware's prefetcher stops at each page
HALVES = ir.VectorType(I16, LANES)
FP32_BIAS = 127  # of the exponent


def _widened(builder: ir.IRBuilder, halves: ir.Value, dtype: str) -> ir.Value:
    """The floats of 16 values of 16 bits."""
    if dtype == "bf16":
        return builder.bitcast(builder.shl(builder.zext(halves, INTS), constant(INTS, 16)), FLOATS)
    if processor().fp16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the fields into place, keeping the sign; the product then corrects the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, INTS), constant(INTS, 13)), constant(INTS, 0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), constant(FLOATS, 2.0**112))


def _read_floats(builder: ir.IRBuilder, at: ir.Value, dtype: str) -> ir.Value:
    if dtype == "fp32":
        return emit_read(builder, at, FLOATS)
    return _widened(builder, emit_read(builder, at, HALVES), dtype)


def _floats_of_words(builder: ir.IRBuilder, words: ir.Value, dtype: str) -> list[ir.Value]:
    """The one or two values in each of 16 words of 32 bits."""
    if dtype == "fp32":
        return [builder.bitcast(words, FLOATS)]
    if dtype == "bf16":
        low = builder.shl(words, constant(INTS, 16))
        high = builder.and_(words, constant(INTS, 0xFFFF0000))
        return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]
    halves = builder.bitcast(words, ir.VectorType(I16, 2 * LANES))
    return [_widened(builder, emit_shuffle(builder, halves, range(start, 2 * LANES, 2)), dtype) for start in (0, 1)]


def _read_four_words(builder: ir.IRBuilder, at: ir.Value, bytes_left: int) -> ir.Value:
    """Nothing past `bytes_left` is read, since the file may end there."""
    count = min(8, bytes_left // 2)
    halves = emit_read(builder, at, ir.VectorType(I16, count))
    filled = emit_shuffle(builder, halves, [min(index, count - 1) for index in range(8)])
    return builder.bitcast(filled, ir.VectorType(I32, 4))


def _transposed_quarters(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> list[ir.Value]:
    """Transpose the 4 by 4 words in each quarter of four vectors."""

    def mixed(first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
        return emit_shuffle(
            builder, first, [quarter + pick for quarter in range(0, LANES, 4) for pick in picks], second
        )

    a, b, c, d = vectors
    columns = []
    for start in (0, 2):
        interleaved = start, LANES + start, start + 1, LANES + start + 1
        upper = mixed(a, b, interleaved)
        lower = mixed(c, d, interleaved)
        columns += [mixed(upper, lower, (0, 1, LANES, LANES + 1)), mixed(upper, lower, (2, 3, LANES + 2, LANES + 3))]
    return columns


def _words_by_row(builder: ir.IRBuilder, at: ir.Value, row_bytes: int) -> Iterator[ir.Value]:
    """A group holds its 16 rows one after another. Yield the first word of every row, then the second, and so on."""
    if row_bytes == 4:
        yield emit_read(builder, at, INTS)
    elif row_bytes == 8:
        both = emit_read(builder, at, ir.VectorType(I32, 2 * LANES))
        yield from (emit_shuffle(builder, both, range(start, 2 * LANES, 2)) for start in (0, 1))
    else:
        for start in range(0, row_bytes, 16):
            offsets = [row * row_bytes + start for row in range(TILE)]
            rows = [_read_four_words(builder, emit_offset(builder, at, x), TILE * row_bytes - x) for x in offsets]
            yield from _transposed_quarters(builder, [emit_join(builder, rows[first::4]) for first in range(4)])


def _kept_values(builder: ir.IRBuilder, at: ir.Value, count: int, dtype: str) -> Iterator[ir.Value]:
    """Yield the first kept value of a group for each row of a tile, then the second, and so on."""
    row_bytes = count * itemsize(dtype)
    if count == 1:
        yield _read_floats(builder, at, dtype)
        return
    for words in _words_by_row(builder, at, row_bytes):
        yield from _floats_of_words(builder, words, dtype)


def _permuted(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """table[index modulo its length], for a table of a power of two that one instruction can look up."""
    size = table.type.count

    def repeated(lanes: int) -> ir.Value:
        return emit_shuffle(builder, table, [lane % size for lane in range(lanes)])

    if processor().avx512:
        name = "vpermilvar.ps.512" if size == 4 else "permvar.sf.512"
        return emit_call(builder, f"llvm.x86.avx512.{name}", FLOATS, repeated(LANES), index)
    if processor().avx2:
        name = "llvm.x86.avx.vpermilvar.ps.256" if size == 4 else "llvm.x86.avx2.permps"
        eight = repeated(8)
        return emit_in_parts(builder, 2, lambda half: emit_call(builder, name, eight.type, eight, half), index)
    # NEON looks up bytes, in up to four registers.
    register = ir.VectorType(I8, 16)
    registers = [
        builder.bitcast(emit_shuffle(builder, table, range(start, start + 4)), register) for start in range(0, size, 4)
    ]
    first_bytes = builder.mul(builder.and_(index, constant(INTS, size - 1)), constant(INTS, 0x04040404))
    all_bytes = builder.add(first_bytes, constant(INTS, 0x03020100))

    def quarter(indices: ir.Value) -> ir.Value:
        name = f"llvm.aarch64.neon.tbl{len(registers)}.v16i8"
        found = emit_call(builder, name, register, *registers, builder.bitcast(indices, register))
        return builder.bitcast(found, ir.VectorType(F32, 4))

    return emit_in_parts(builder, 4, quarter, all_bytes)


def _look_up(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """table[index modulo its length], for a table of 4, 8, 16 or 32 floats. Any other bit of the index is ignored."""
    size = table.type.count
    if size == 1:
        return emit_shuffle(builder, table, [0] * LANES)
    if size <= processor().table_floats:
        return _permuted(builder, table, index)
    half = size // 2
    lower = _look_up(builder, emit_shuffle(builder, table, range(half)), index)
    upper = _look_up(builder, emit_shuffle(builder, table, range(half, size)), index)
    is_upper = builder.icmp_unsigned("!=", builder.and_(index, constant(INTS, half)), constant(INTS, 0))
    return builder.select(is_upper, upper, lower)


def _window(pattern: Pattern, slot: int) -> range:
    """Columns of a group among which its kept value number `slot` lies. It has `slot` others before it."""
    choices = pattern.m - pattern.n + 1
    size = min(pattern.m, max(4, 1 << (choices - 1).bit_length()))
    start = min(slot, pattern.m - size)
    return range(start, start + size)


def is_worth_decoding(pattern: Pattern) -> bool:
    """Whether a product from the packed values keeps up with one from the dense matrix.

    A pattern that keeps over half saves too little reading, and a long window takes several instructions to look up.
    """
    if pattern == (2, 4):
        return True
    return 2 * pattern.n <= pattern.m and len(_window(pattern, 0)) <= processor().table_floats


def _read_window(builder: ir.IRBuilder, inputs: ir.Value, window: range) -> ir.Value:
    """Its inputs, filled up to a power of two."""
    table = emit_read(builder, emit_offset(builder, inputs, 4 * window.start), ir.VectorType(F32, len(window)))
    size = max(4, 1 << (len(window) - 1).bit_length())
    return emit_shuffle(builder, table, [min(lane, len(window) - 1) for lane in range(size)])


def _kept_columns(builder: ir.IRBuilder, codes: ir.Value, pattern: Pattern) -> Iterator[ir.Value]:
    """For each kept value of the group in the low bits of `codes`, yield its index in its `_window`."""
    if pattern == (2, 4):  # two columns of two bits each
        yield codes
        yield builder.lshr(codes, constant(INTS, 2))
        return
    for slot in range(pattern.n):  # a bit for each column
        rest = builder.and_(codes, builder.sub(codes, constant(INTS, 1)))
        lowest_bit = builder.xor(codes, rest)
        # A power of two, as a float, has the number of its bit in its exponent.
        exponent = builder.lshr(builder.bitcast(builder.sitofp(lowest_bit, FLOATS), INTS), constant(INTS, 23))
        yield builder.sub(exponent, constant(INTS, FP32_BIAS + _window(pattern, slot).start))
        codes = rest


def _add_product(builder: ir.IRBuilder, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> None:
    builder.store(emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, weights, inputs, builder.load(total)), total)


def _new_sum(builder: ir.IRBuilder) -> ir.Value:
    return cgutils.alloca_once_value(builder, constant(FLOATS, 0))


def _addresses(
    builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, present: ir.Value, count: int
) -> list[ir.Value]:
    """Of `count` rows or tokens. If fewer are `present`, the last is repeated."""
    last = builder.sub(present, I64(1))
    numbers = [emit_call(builder, "llvm.smin.i64", I64, I64(index), last) for index in range(1, count)]
    return [first, *(builder.add(first, builder.mul(number, stride)) for number in numbers)]


def sparse_tile(dtype: str, pattern: Pattern, tokens: int) -> Any:
    """A function of ((values, positions), (x, tokens present), groups, out), which leaves 16 sums for each token."""
    group_bytes = TILE * pattern.n * itemsize(dtype)
    groups_per_word = 32 // pattern.m
    pair = types.UniTuple(types.int64, 2)

    @operation(types.void, pair, pair, types.int64, address)
    def product(builder: ir.IRBuilder, tile: ir.Value, batch: ir.Value, groups: ir.Value, out: ir.Value) -> None:
        tile_values, tile_positions = cgutils.unpack_tuple(builder, tile)
        x, present = cgutils.unpack_tuple(builder, batch)
        token_inputs = _addresses(builder, x, builder.mul(groups, I64(4 * pattern.m)), present, tokens)
        # Kept values take turns at two sums, so that neither waits for the other.
        sums = [(_new_sum(builder), _new_sum(builder)) for _ in range(tokens)]

        def add_group(group: ir.Value, codes: ir.Value) -> None:
            values = builder.add(tile_values, builder.mul(group, I64(group_bytes)))
            for line in range(0, group_bytes, LINE):
                emit_prefetch(builder, emit_offset(builder, values, AHEAD + line))
            offset = builder.mul(group, I64(4 * pattern.m))
            columns = _kept_columns(builder, codes, pattern)
            kept = _kept_values(builder, values, pattern.n, dtype)
            for slot, (index, weights) in enumerate(zip(columns, kept, strict=False)):
                for inputs, own_sums in zip(token_inputs, sums, strict=True):
                    table = _read_window(builder, builder.add(inputs, offset), _window(pattern, slot))
                    _add_product(builder, own_sums[slot % 2], weights, _look_up(builder, table, index))

        words = builder.sdiv(emit_offset(builder, groups, groups_per_word - 1), I64(groups_per_word))
        with cgutils.for_range(builder, words) as word:
            positions = builder.add(tile_positions, builder.mul(word.index, I64(LINE)))
            emit_prefetch(builder, emit_offset(builder, positions, AHEAD // 4))
            codes = cgutils.alloca_once_value(builder, emit_read(builder, positions, INTS))
            first = builder.mul(word.index, I64(groups_per_word))
            last = emit_call(builder, "llvm.smin.i64", I64, emit_offset(builder, first, groups_per_word), groups)
            with cgutils.for_range(builder, last, start=first) as group:
                add_group(group.index, builder.load(codes))
                builder.store(builder.lshr(builder.load(codes), constant(INTS, pattern.m % 32)), codes)
        for token, (even, odd) in enumerate(sums):
            total = builder.fadd(builder.load(even), builder.load(odd))
            emit_write(builder, emit_offset(builder, out, 4 * TILE * token), total)

    return product


def _total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """The sum of its lanes, in a fixed order."""
    while vector.type.count > 1:
        half = vector.type.count // 2
        vector = builder.fadd(
            emit_shuffle(builder, vector, range(half)), emit_shuffle(builder, vector, range(half, 2 * half))
        )
    return builder.extract_element(vector, I32(0))


def _read_rest(builder: ir.IRBuilder, at: ir.Value, size: ir.Value) -> ir.Value:
    """The address of a copy of `size` bytes, filled up with zeros to a vector."""
    copy = cgutils.alloca_once_value(builder, constant(FLOATS, 0))
    cgutils.raw_memcpy(builder, copy, at, size, 1)
    return copy


def dense_block(dtype: str, rows: int, tokens: int) -> Any:
    """A function of ((values, rows present), (x, tokens present), columns, out), which leaves [tokens, rows] sums."""
    size = itemsize(dtype)
    pair = types.UniTuple(types.int64, 2)

    @operation(types.void, pair, pair, types.int64, address)
    def product(builder: ir.IRBuilder, block: ir.Value, batch: ir.Value, columns: ir.Value, out: ir.Value) -> None:
        values, rows_present = cgutils.unpack_tuple(builder, block)
        x, tokens_present = cgutils.unpack_tuple(builder, batch)
        row_bytes = builder.mul(columns, I64(size))
        row_values = _addresses(builder, values, row_bytes, rows_present, rows)
        token_inputs = _addresses(builder, x, builder.mul(columns, I64(4)), tokens_present, tokens)
        next_block = builder.add(values, builder.mul(row_bytes, I64(rows)))
        sums = [[_new_sum(builder) for _ in range(rows)] for _ in range(tokens)]

        def moved(addresses: list[ir.Value], column: ir.Value, value_size: int) -> list[ir.Value]:
            offset = builder.mul(column, I64(value_size))
            return [builder.gep(builder.inttoptr(at, I8.as_pointer()), [offset]) for at in addresses]

        def add_vectors(weight_addresses: list[ir.Value], input_addresses: list[ir.Value]) -> None:
            weights = [_read_floats(builder, at, dtype) for at in weight_addresses]
            for at, own_sums in zip(input_addresses, sums, strict=True):
                inputs = emit_read(builder, at, FLOATS)
                for total, row in zip(own_sums, weights, strict=True):
                    _add_product(builder, total, row, inputs)

        rest = builder.and_(columns, I64(LANES - 1))
        in_vectors = builder.sub(columns, rest)
        with cgutils.for_range_slice(builder, I64(0), in_vectors, I64(LANES)) as (column, _):
            (ahead,) = moved([next_block], column, rows * size)
            for line in range(0, rows * size * LANES, LINE):
                emit_prefetch(builder, builder.gep(ahead, [I64(line)]))
            add_vectors(moved(row_values, column, size), moved(token_inputs, column, 4))
        with builder.if_then(builder.icmp_signed(">", rest, I64(0)), likely=False):
            add_vectors(
                [_read_rest(builder, at, builder.mul(rest, I64(size))) for at in moved(row_values, in_vectors, size)],
                [_read_rest(builder, at, builder.mul(rest, I64(4))) for at in moved(token_inputs, in_vectors, 4)],
            )
        for index, total in enumerate(total for own_sums in sums for total in own_sums):
            emit_write(builder, emit_offset(builder, out, 4 * index), _total(builder, builder.load(total)))

    return product
