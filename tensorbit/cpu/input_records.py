"""Inputs that are rounded to 8 bits, and the records in which the integer products read them.

A record holds a strip of each of GROUP tokens, then their scales, and then the sum of each half of each strip.
Products that take unsigned inputs get them with OFFSET added, and without the sums.
"""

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
    ROUNDER,
    address,
    constant,
    emit_call,
    emit_offset,
    emit_read,
    emit_read_bf16s,
    emit_splat,
    emit_write,
    operation,
)
from tensorbit.pattern import STRIP

GROUP = 8  # tokens in a record, whose sums fit in the registers together
# Where each part starts.
RECORD_SCALES = GROUP * STRIP  # an fp32 for each token
RECORD_SUMS = RECORD_SCALES + 4 * GROUP  # two int16 for each token
RECORD = RECORD_SUMS + 4 * GROUP
OFFSET = 128  # which makes an input unsigned
LEAST_PEAK = 27 << 23  # the bits of 2^-100, the smallest peak that a strip of inputs is given
SIXTEEN_BYTES = ir.VectorType(I8, LANES)


def _peak(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """The largest magnitude. Without their signs, the bits of floats order as they do, so NaN comes out on top."""
    top = constant(INTS, LEAST_PEAK)
    for floats in vectors:
        magnitudes = builder.and_(builder.bitcast(floats, INTS), constant(INTS, 0x7FFFFFFF))
        top = emit_call(builder, "llvm.smax.v16i32", INTS, top, magnitudes)
    return builder.bitcast(emit_call(builder, "llvm.vector.reduce.smax.v16i32", I32, top), F32)


def _write_half_sums(builder: ir.IRBuilder, at: ir.Value, integers: list[ir.Value]) -> None:
    """The bits of ROUNDER, which `integers` still have, all lie above the low 16."""
    for half in range(2):
        lanes = builder.add(integers[2 * half], integers[2 * half + 1])
        total = emit_call(builder, "llvm.vector.reduce.add.v16i32", I32, lanes)
        emit_write(builder, emit_offset(builder, at, 2 * half), builder.trunc(total, I16))


@operation(types.void, types.UniTuple(address, 2), address, types.int64, types.int64)
def round_strip(builder: ir.IRBuilder, strip: ir.Value, record: ir.Value, token: ir.Value, offset: ir.Value) -> None:
    """Multiply a strip of (floats, bf16 factors), and round it into a token's slot in a record. `offset` is added."""
    source, factors = cgutils.unpack_tuple(builder, strip)
    vectors = []
    for column in range(0, STRIP, LANES):
        inputs = emit_read(builder, emit_offset(builder, source, 4 * column), FLOATS)
        vectors.append(builder.fmul(inputs, emit_read_bf16s(builder, emit_offset(builder, factors, 2 * column))))
    peak = _peak(builder, vectors)
    gain = emit_splat(builder, builder.fdiv(F32(127), peak))
    offsets = emit_splat(builder, builder.trunc(offset, I8))
    slot = builder.add(record, builder.mul(token, I64(STRIP)))
    integers = []
    for index, floats in enumerate(vectors):
        rounded = builder.bitcast(builder.fadd(builder.fmul(floats, gain), constant(FLOATS, ROUNDER)), INTS)
        stored = builder.add(builder.trunc(rounded, SIXTEEN_BYTES), offsets)
        emit_write(builder, emit_offset(builder, slot, LANES * index), stored)
        integers.append(rounded)
    token_fields = builder.add(record, builder.mul(token, I64(4)))
    emit_write(builder, emit_offset(builder, token_fields, RECORD_SCALES), builder.fmul(peak, F32(1 / 127)))
    if processor().avx2:  # no other products read the sums
        with builder.if_then(builder.icmp_signed("==", offset, I64(0))):
            _write_half_sums(builder, emit_offset(builder, token_fields, RECORD_SUMS), integers)
