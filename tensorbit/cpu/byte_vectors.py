"""Instructions on vectors of 64 bytes, each in the best form that the processor has, and in a portable one."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from tensorbit.cpu.processor import processor
from tensorbit.cpu.simd import I8, I16, I64, INTS, LANES, constant, emit_call, emit_in_parts, emit_read, emit_shuffle

VECTOR_BYTES = 64
BYTES = ir.VectorType(I8, VECTOR_BYTES)
WORDS = ir.VectorType(I16, VECTOR_BYTES // 2)
NEON_BYTES = ir.VectorType(I8, 16)
# LLVM's names for an x86 instruction: on 256 bits, and on 512.
SHUFFLE = "llvm.x86.avx2.pshuf.b", "llvm.x86.avx512.pshuf.b.512"
MULTIPLY_BYTES = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx512.pmaddubs.w.512"
MULTIPLY_WORDS = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"


def _x86(builder: ir.IRBuilder, names: tuple[str, str], result: ir.VectorType, *values: ir.Value) -> ir.Value:
    narrow, wide = names
    if processor().avx512:
        return emit_call(builder, wide, result, *values)
    half = ir.VectorType(result.element, result.count // 2)
    return emit_in_parts(builder, 2, lambda *halves: emit_call(builder, narrow, half, *halves), *values)


def shifted(builder: ir.IRBuilder, value: ir.Value, left: int) -> ir.Value:
    """x86 can shift bytes only as 16-bit words, so there bits cross over from a neighbour."""
    kind = BYTES if processor().neon else WORDS
    lanes = builder.bitcast(value, kind)
    count = constant(kind, abs(left))
    moved = builder.shl(lanes, count) if left > 0 else builder.lshr(lanes, count)
    return builder.bitcast(moved, BYTES)


def masked(builder: ir.IRBuilder, value: ir.Value, mask: int) -> ir.Value:
    return builder.and_(value, constant(BYTES, mask))


def vnni_dot(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Each 32-bit lane of `sums`, plus its four products."""
    operands = builder.bitcast(unsigned, INTS), builder.bitcast(signed, INTS)
    return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, *operands)


def short_dots(
    builder: ir.IRBuilder, sums: ir.Value, unsigned: Sequence[ir.Value], signed: Sequence[ir.Value]
) -> ir.Value:
    """The same without VNNI, for several vectors. All their pairs of products must add up within 16 bits."""
    pairs = [_x86(builder, MULTIPLY_BYTES, WORDS, *operands) for operands in zip(unsigned, signed, strict=True)]
    return builder.add(sums, _x86(builder, MULTIPLY_WORDS, INTS, reduce(builder.add, pairs), constant(WORDS, 1)))


def signed_dot(builder: ir.IRBuilder, sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
    """The same, for two signed vectors. No input is -128."""
    if processor().dotprod:

        def quarter(sums: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
            return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, inputs)

        return emit_in_parts(builder, 4, quarter, sums, inputs, weights)
    if processor().avx2:  # the weights' signs move onto the inputs. A pair is at most 2 * 128 * 127.
        return short_dots(
            builder, sums, [_with_signs(builder, weights, weights)], [_with_signs(builder, inputs, weights)]
        )
    for byte in range(4):
        sums = builder.add(sums, builder.mul(_widened(builder, inputs, byte), _widened(builder, weights, byte)))
    return sums


def _with_signs(builder: ir.IRBuilder, values: ir.Value, signs: ir.Value) -> ir.Value:
    """Negate the values where `signs` is negative. Where it is 0, the result may be 0."""
    if processor().avx512:
        return builder.select(builder.icmp_signed("<", signs, constant(BYTES, 0)), builder.neg(values), values)

    def half(values: ir.Value, signs: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.psign.b", values.type, values, signs)

    return emit_in_parts(builder, 2, half, values, signs)


def _widened(builder: ir.IRBuilder, value: ir.Value, byte: int) -> ir.Value:
    """One signed byte of each 32-bit lane."""
    on_top = builder.shl(builder.bitcast(value, INTS), constant(INTS, 24 - 8 * byte))
    return builder.ashr(on_top, constant(INTS, 24))


def _neon_look_up(builder: ir.IRBuilder, registers: Sequence[ir.Value], indices: ir.Value) -> ir.Value:
    name = f"llvm.aarch64.neon.tbl{len(registers)}.v16i8"
    return emit_in_parts(builder, 4, lambda quarter: emit_call(builder, name, NEON_BYTES, *registers, quarter), indices)


def look_up(builder: ir.IRBuilder, table: tuple[int, ...], codes: ir.Value) -> ir.Value:
    """table[code], for a table of 4, 8, 16 or 32 bytes."""
    sixteens = [table[start : start + 16] for start in range(0, len(table), 16)]
    if processor().neon:
        return _neon_look_up(builder, [constant(NEON_BYTES, *part) for part in sixteens], codes)
    if not processor().avx2:
        return _look_up_portably(builder, table, codes)
    # x86 reads four bits of a code. The fifth, as a sign, chooses between the halves of the table.
    lower, *upper = (_x86(builder, SHUFFLE, BYTES, constant(BYTES, *part), codes) for part in sixteens)
    if not upper:
        return lower
    is_upper = builder.icmp_signed("<", shifted(builder, codes, 3), constant(BYTES, 0))
    return builder.select(is_upper, upper[0], lower)


def _look_up_portably(builder: ir.IRBuilder, table: tuple[int, ...], codes: ir.Value) -> ir.Value:
    """A byte at a time."""
    entries = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(I8, len(table)), table))
    result = cgutils.alloca_once_value(builder, codes)
    with cgutils.for_range(builder, I64(VECTOR_BYTES)) as loop:
        byte = builder.gep(builder.bitcast(result, I8.as_pointer()), [loop.index])
        code = builder.zext(builder.load(byte), I64)
        builder.store(builder.load(builder.gep(entries, [I64(0), code])), byte)
    return builder.load(result)


def gathered(builder: ir.IRBuilder, at: ir.Value, positions: ir.Value) -> ir.Value:
    """The byte that each position names among eight at `at`. Of a lane's four, the last two name the second half."""
    eight = emit_read(builder, at, ir.VectorType(I64, 1))
    table = builder.bitcast(emit_shuffle(builder, eight, [0] * 8), BYTES)
    if processor().neon:
        return _neon_look_up(builder, [emit_shuffle(builder, table, range(16))], positions)
    if processor().avx2:
        return _x86(builder, SHUFFLE, BYTES, table, positions)
    choices = [emit_shuffle(builder, table, [column, column, column + 4, column + 4] * LANES) for column in range(4)]
    odd = builder.icmp_unsigned("!=", masked(builder, positions, 1), constant(BYTES, 0))
    upper = builder.icmp_unsigned("!=", masked(builder, positions, 2), constant(BYTES, 0))
    low = builder.select(odd, choices[1], choices[0])
    high = builder.select(odd, choices[3], choices[2])
    return builder.select(upper, high, low)
