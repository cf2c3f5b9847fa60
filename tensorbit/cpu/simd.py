"""A vector of 16 floats for numba, and raw memory access by address.

LLVM maps the vector onto AVX-512, AVX2, SSE or NEON registers. Only `pick` and fp16 conversion
name an instruction set, and each has a portable form.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
Vector = Any
Four = tuple[Vector, Vector, Vector, Vector]


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tensorbit.Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector, address = VectorType(), types.int64


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            triple, _, features = context.codegen().magic_tuple()
            builder.features = {*features.split(","), triple.partition("-")[0]}
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*parameters), lower
        by_arity: list[Callable[..., Any]] = [
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
        ]
        return intrinsic(by_arity[len(parameters)])

    return decorate


def emit_call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def emit_read(builder: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(at, kind.as_pointer()), align=1)


def emit_shuffle(builder: Any, a: Any, lanes: Any, b: Any = None) -> Any:
    return builder.shuffle_vector(a, a if b is None else b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return emit_shuffle(builder, single, [0] * LANES)


def _ints(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)


def _from_fp16(builder: Any, halves: Any) -> Any:
    if builder.features & {"+f16c", "aarch64", "arm64"}:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Move the fields into place, keeping the sign; the product then corrects the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, INTS), _ints(13)), _ints(0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, FLOATS), ir.Constant(FLOATS, [2.0**112] * LANES))


@operation(vector, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return emit_splat(builder, value)


@operation(vector, address)
def load(builder: Any, at: Any) -> Any:
    return emit_read(builder, at, FLOATS)


@operation(vector, address)
def load_bf16(builder: Any, at: Any) -> Any:
    wide = builder.zext(emit_read(builder, at, ir.VectorType(I16, LANES)), INTS)
    return builder.bitcast(builder.shl(wide, _ints(16)), FLOATS)


@operation(vector, address)
def load_fp16(builder: Any, at: Any) -> Any:
    return _from_fp16(builder, emit_read(builder, at, ir.VectorType(I16, LANES)))


@operation(types.void, address, vector)
def store(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(at, FLOATS.as_pointer()), align=1)


@operation(types.void, address, types.float32)
def write_bf16(builder: Any, at: Any, value: Any) -> None:
    rounded = builder.lshr(builder.add(builder.bitcast(value, I32), I32(0x8000)), I32(16))
    builder.store(builder.trunc(rounded, I16), builder.inttoptr(at, I16.as_pointer()), align=1)


@operation(vector, vector)
def low_bf16(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(pairs, INTS), _ints(16)), FLOATS)


@operation(vector, vector)
def high_bf16(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, INTS), _ints(0xFFFF0000)), FLOATS)


@operation(vector, vector, vector)
def evens(builder: Any, a: Any, b: Any) -> Any:
    return emit_shuffle(builder, a, range(0, 2 * LANES, 2), b)


@operation(vector, vector, vector)
def odds(builder: Any, a: Any, b: Any) -> Any:
    return emit_shuffle(builder, a, range(1, 2 * LANES, 2), b)


@operation(vector, vector, types.int32)
def shift(builder: Any, codes: Any, count: Any) -> Any:
    """Shift each lane's bits right."""
    return builder.bitcast(builder.lshr(builder.bitcast(codes, INTS), emit_splat(builder, count)), FLOATS)


@operation(vector, address, vector)
def pick(builder: Any, at: Any, codes: Any) -> Any:
    """For each lane, the one of four floats at `at` that the lane's two low bits name."""
    four, index = emit_read(builder, at, ir.VectorType(F32, 4)), builder.bitcast(codes, INTS)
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
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


@operation(vector, vector, vector)
def add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@operation(vector, vector, vector)
def multiply(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b)


@operation(vector, vector, types.int64, types.float32)
def with_lane(builder: Any, value: Any, index: Any, number: Any) -> Any:
    return builder.insert_element(value, number, index)


@operation(vector, vector, vector)
def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@operation(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return emit_call(builder, "llvm.vector.reduce.fmax.v16f32", F32, value, fastmath=("nnan",))


@operation(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return emit_call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(0), value, fastmath=("reassoc", "nsz"))


@operation(types.float32, vector, types.int64)
def lane(builder: Any, value: Any, index: Any) -> Any:
    return builder.extract_element(value, index)


@operation(types.CPointer(types.float32), address)
def floats(builder: Any, at: Any) -> Any:
    return builder.inttoptr(at, F32.as_pointer())


@operation(types.CPointer(types.int64), address)
def int64s(builder: Any, at: Any) -> Any:
    return builder.inttoptr(at, I64.as_pointer())


@operation(types.uint32, address)
def read_word(builder: Any, at: Any) -> Any:
    return emit_read(builder, at, I32)


@operation(types.float32, address)
def read_bf16(builder: Any, at: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(emit_read(builder, at, I16), I32), I32(16)), F32)


@operation(types.float32, address)
def read_fp16(builder: Any, at: Any) -> Any:
    return builder.extract_element(_from_fp16(builder, emit_splat(builder, emit_read(builder, at, I16))), I32(0))


@operation(types.int64, types.int64)
def trailing_zeros(builder: Any, value: Any) -> Any:
    return builder.cttz(value, ir.IntType(1)(0))


@operation(types.void, address)
def prefetch(builder: Any, at: Any) -> None:
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(at, I8.as_pointer()), I32(0), I32(3), I32(1))


@operation(types.int64, address)
def atomic_read(builder: Any, at: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(at, I64.as_pointer()), "acquire", 8, typ=I64)


@operation(types.void, address)
def atomic_increment(builder: Any, at: Any) -> None:
    builder.atomic_rmw("add", builder.inttoptr(at, I64.as_pointer()), I64(1), "acq_rel")


@operation(types.boolean, address, types.int64)
def claim(builder: Any, at: Any, expected: Any) -> Any:
    """Raise a counter from `expected` by one, unless another thread has."""
    pointer = builder.inttoptr(at, I64.as_pointer())
    outcome = builder.cmpxchg(pointer, expected, builder.add(expected, I64(1)), "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@operation(types.void, address, types.int64, types.int64, types.int64)
def call(builder: Any, function: Any, first: Any, second: Any, third: Any) -> None:
    """Call the C function at an address."""
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I64])
    builder.call(builder.inttoptr(function, kind.as_pointer()), [first, second, third])


@operation(types.void)
def yield_core(builder: Any) -> None:
    emit_call(builder, "sched_yield", I32)
