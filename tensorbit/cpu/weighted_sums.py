"""Both products of attention: a few rows of floats, times cached vectors. Operands are addresses."""

from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tensorbit.cpu.processor import processor
from tensorbit.cpu.simd import (
    F32,
    FLOATS,
    I64,
    LANES,
    constant,
    emit_call,
    emit_offset,
    emit_prefetch,
    emit_read,
    emit_read_bf16s,
    emit_splat,
    emit_write,
    fields_type,
    operation,
)

PAIR = 2 * LANES  # the sums that a row gets
FEW_ROWS = 4
MANY_ROWS = 8 if processor().avx512 else FEW_ROWS  # as many as there are registers for
BF16_BYTES, FP32_BYTES = 2, 4


class Rows(NamedTuple):
    """Rows of fp32."""

    address: int
    stride: int  # in bytes
    height: int  # FEW_ROWS or MANY_ROWS


class Columns(NamedTuple):
    """Two columns of cached vectors. Distances are in bytes."""

    address: int
    stride: int  # from one vector of a column to the next
    gap: int  # from the first column to the second
    ahead: int  # how far to prefetch
    size: int  # of a number: BF16_BYTES or FP32_BYTES


def _emit_sums(
    builder: ir.IRBuilder, rows: list[ir.Value], span: ir.Value, columns: ir.Value, size: int
) -> list[list[ir.Value]]:
    """Return each row's two vectors of sums."""
    start, stop = cgutils.unpack_tuple(builder, span)
    first_vector, stride, gap, ahead, _ = cgutils.unpack_tuple(builder, columns)
    sums = [[cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in range(2)] for _ in rows]
    with cgutils.for_range(builder, stop, start) as loop:
        low = builder.add(first_vector, builder.mul(loop.index, stride))
        vectors = []
        for at in (low, builder.add(low, gap)):
            emit_prefetch(builder, builder.add(at, ahead))
            vectors.append(emit_read_bf16s(builder, at) if size == BF16_BYTES else emit_read(builder, at, FLOATS))
        for row, row_sums in zip(rows, sums, strict=True):
            number = builder.gep(builder.inttoptr(row, F32.as_pointer()), [loop.index])
            weight = emit_splat(builder, builder.load(number))
            for vector, total in zip(vectors, row_sums, strict=True):
                terms = weight, vector, builder.load(total)
                builder.store(emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, *terms), total)
    return [[builder.load(total) for total in row_sums] for row_sums in sums]


def _row_addresses(builder: ir.IRBuilder, first: ir.Value, stride: ir.Value, count: int) -> list[ir.Value]:
    return [builder.add(first, builder.mul(stride, I64(row))) for row in range(count)]


@operation(types.void, fields_type(Rows), types.UniTuple(types.int64, 2), fields_type(Columns), fields_type(Rows))
def weighted_sums(builder: ir.IRBuilder, rows: ir.Value, span: ir.Value, columns: ir.Value, out: ir.Value) -> None:
    """For each row, add up its numbers within the (start, stop) of `span` times the columns' vectors.

    The same row of `out` gets that PAIR of sums. A loop is written for each height and size, so that the sums stay
    in registers, and the one that fits is chosen as the kernel runs.
    """
    first_row, row_stride, count = cgutils.unpack_tuple(builder, rows)
    *_, size = cgutils.unpack_tuple(builder, columns)
    first_out, out_stride, _ = cgutils.unpack_tuple(builder, out)
    for known_count, known_size in product(sorted({FEW_ROWS, MANY_ROWS}), (BF16_BYTES, FP32_BYTES)):
        is_count = builder.icmp_signed("==", count, I64(known_count))
        is_size = builder.icmp_signed("==", size, I64(known_size))
        with builder.if_then(builder.and_(is_count, is_size)):
            sources = _row_addresses(builder, first_row, row_stride, known_count)
            targets = _row_addresses(builder, first_out, out_stride, known_count)
            sums = _emit_sums(builder, sources, span, columns, known_size)
            for target, (low, high) in zip(targets, sums, strict=True):
                emit_write(builder, target, low)
                emit_write(builder, emit_offset(builder, target, FP32_BYTES * LANES), high)
