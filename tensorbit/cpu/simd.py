"""A vector of 16 floats for numba, and raw memory access by address.

LLVM maps the vector onto AVX-512, AVX2, SSE or NEON registers. Only `pick` and fp16 conversion
name an instruction set, and each has a portable form.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
F32 = ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
Vector = Any
Four = tuple[Vector, Vector, Vector, Vector]


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tensorbit.Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector = VectorType()
address = types.int64


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
            triple, _, features = context.codegen().magic_tuple()
            builder.features = {*features.split(","), triple.partition("-")[0]}
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*parameters), lower
        # numba counts the parameters of this function, so it cannot take *values.
        by_arity: list[Callable[..., Any]] = [
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
        ]
        return intrinsic(by_arity[len(parameters)])

    return decorate


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def emit_read(builder: ir.IRBuilder, at: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(at, kind.as_pointer()), align=1)


def emit_write(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(at, value.type.as_pointer()), align=1)


def emit_prefetch(builder: ir.IRBuilder, at: ir.Value) -> None:
    for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
    pointer = builder.inttoptr(at, I8.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_every_cache, as_data)


def emit_read_bf16s(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    wide = builder.zext(emit_read(builder, at, ir.VectorType(I16, LANES)), INTS)
    return builder.bitcast(builder.shl(wide, _ints(16)), FLOATS)


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, lanes: Sequence[int], b: ir.Value = None) -> ir.Value:
    return builder.shuffle_vector(a, a if b is None else b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return emit_shuffle(builder, single, [0] * LANES)


def _ints(value: int) -> ir.Value:
    return ir.Constant(INTS, [value] * LANES)


def _from_fp16(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    if builder.features & {"+f16c", "aarch64", "arm64"}:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the fields into place, keeping the sign; the product then corrects the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, INTS), _ints(13)), _ints(0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), ir.Constant(FLOATS, [2.0**112] * LANES))


@operation(vector, types.float32)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(builder, value)


@operation(vector, address)
def load(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return emit_read(builder, at, FLOATS)


@operation(vector, address)
def load_bf16(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return emit_read_bf16s(builder, at)


@operation(vector, address)
def load_fp16(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return _from_fp16(builder, emit_read(builder, at, ir.VectorType(I16, LANES)))


@operation(types.void, address, vector)
def store(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    emit_write(builder, at, value)


@operation(types.void, address, types.float32)
def write_bf16(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    rounded = builder.lshr(builder.add(builder.bitcast(value, I32), I32(0x8000)), I32(16))
    emit_write(builder, at, builder.trunc(rounded, I16))


@operation(vector, vector)
def low_bf16(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(pairs, INTS), _ints(16)), FLOATS)


@operation(vector, vector)
def high_bf16(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, INTS), _ints(0xFFFF0000)), FLOATS)


@operation(vector, vector, vector)
def evens(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return emit_shuffle(builder, a, range(0, 2 * LANES, 2), b)


@operation(vector, vector, vector)
def odds(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return emit_shuffle(builder, a, range(1, 2 * LANES, 2), b)


@operation(vector, vector, types.int32)
def shift(builder: ir.IRBuilder, codes: ir.Value, count: ir.Value) -> ir.Value:
    """Shift each lane's bits right."""
    return builder.bitcast(builder.lshr(builder.bitcast(codes, INTS), emit_splat(builder, count)), FLOATS)


@operation(vector, address, vector)
def pick(builder: ir.IRBuilder, at: ir.Value, codes: ir.Value) -> ir.Value:
    """For each lane, the one of four floats at `at` that the lane's two low bits name."""
    four = emit_read(builder, at, ir.VectorType(F32, 4))
    index = builder.bitcast(codes, INTS)
    if "+avx512f" in builder.features:
        table = emit_shuffle(builder, four, [0, 1, 2, 3] * 4)
        return emit_call(builder, "llvm.x86.avx512.vpermilvar.ps.512", FLOATS, table, index)
    if "+avx2" in builder.features:
        table = emit_shuffle(builder, four, [0, 1, 2, 3] * 2)
        low, high = (
            emit_call(builder, "llvm.x86.avx.vpermilvar.ps.256", table.type, table, emit_shuffle(builder, index, half))
            for half in (range(8), range(8, 16))
        )
        return emit_shuffle(builder, low, range(LANES), high)
    odd, upper = (builder.icmp_unsigned("!=", builder.and_(index, _ints(bit)), _ints(0)) for bit in (1, 2))
    a, b, c, d = (emit_shuffle(builder, four, [lane] * LANES) for lane in range(4))
    return builder.select(upper, builder.select(odd, d, c), builder.select(odd, b, a))


@operation(vector, vector, vector, vector)
def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


@operation(vector, vector, vector)
def add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b)


@operation(vector, vector, vector)
def multiply(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fmul(a, b)


@operation(vector, vector, types.int64, types.float32)
def with_lane(builder: ir.IRBuilder, value: ir.Value, index: ir.Value, number: ir.Value) -> ir.Value:
    return builder.insert_element(value, number, index)


@operation(vector, vector, vector)
def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@operation(types.float32, vector)
def largest(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.vector.reduce.fmax.v16f32", F32, value, fastmath=("nnan",))


@operation(types.float32, vector)
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(0), value, fastmath=("reassoc", "nsz"))


@operation(types.float32, vector, types.int64)
def lane(builder: ir.IRBuilder, value: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(value, index)


@operation(types.CPointer(types.float32), address)
def floats(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.inttoptr(at, F32.as_pointer())


@operation(types.CPointer(types.int64), address)
def int64s(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.inttoptr(at, I64.as_pointer())


@operation(types.uint32, address)
def read_word(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return emit_read(builder, at, I32)


@operation(types.float32, address)
def read_bf16(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(emit_read(builder, at, I16), I32), I32(16)), F32)


@operation(types.float32, address)
def read_fp16(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.extract_element(_from_fp16(builder, emit_splat(builder, emit_read(builder, at, I16))), I32(0))


@operation(types.int64, types.int64)
def trailing_zeros(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.cttz(value, ir.IntType(1)(0))


@operation(types.void, address)
def prefetch(builder: ir.IRBuilder, at: ir.Value) -> None:
    emit_prefetch(builder, at)


@operation(types.int64, address)
def atomic_read(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(at, I64.as_pointer()), "acquire", 8, typ=I64)


@operation(types.void, address)
def atomic_increment(builder: ir.IRBuilder, at: ir.Value) -> None:
    builder.atomic_rmw("add", builder.inttoptr(at, I64.as_pointer()), I64(1), "acq_rel")


@operation(types.boolean, address, types.int64)
def claim(builder: ir.IRBuilder, at: ir.Value, expected: ir.Value) -> ir.Value:
    """Raise a counter from `expected` by one, unless another thread has."""
    pointer = builder.inttoptr(at, I64.as_pointer())
    outcome = builder.cmpxchg(pointer, expected, builder.add(expected, I64(1)), "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@operation(types.void, address, types.int64, types.int64, types.int64)
def call(builder: ir.IRBuilder, function: ir.Value, first: ir.Value, second: ir.Value, third: ir.Value) -> None:
    """Call the C function at an address."""
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I64])
    builder.call(builder.inttoptr(function, kind.as_pointer()), [first, second, third])


@operation(types.void)
def yield_core(builder: ir.IRBuilder) -> None:
    emit_call(builder, "sched_yield", I32)
