"""A vector of 16 floats for numba, and raw memory access by address.

LLVM maps the vector onto AVX-512, AVX2, SSE or NEON registers. Nothing here names an instruction set.
A function whose name starts with `emit` writes LLVM's instructions, and an `operation` is one that kernels can call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
LINE = 64  # bytes of a cache line
F32 = ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
Vector = Any


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tensorbit.Vector")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector = VectorType()
address = types.int64


def aligned_zeros(count: int, dtype: type) -> np.ndarray:
    """Zeros that start on a cache line. A vector that lies across two takes twice as long to read."""
    size = count * np.dtype(dtype).itemsize
    unaligned = np.zeros(size + LINE, np.uint8)
    start = -unaligned.ctypes.data % LINE
    return unaligned[start : start + size].view(dtype)


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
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


def fields_type(fields: Any) -> Any:
    """numba's type for a NamedTuple of integers."""
    return types.NamedUniTuple(types.int64, len(fields._fields), fields)


def reader(fields: Any) -> Any:
    """A function that reads a NamedTuple of integers from an address."""
    count = len(fields._fields)

    @operation(fields_type(fields), address)
    def read(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
        return emit_read(builder, at, ir.ArrayType(I64, count))

    return read


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def _pointer(builder: ir.IRBuilder, at: ir.Value, kind: ir.Type) -> ir.Value:
    """From an integer, or from another pointer. LLVM can share one index among pointers, but not among integers."""
    cast = builder.inttoptr if at.type == I64 else builder.bitcast
    return cast(at, kind.as_pointer())


def emit_read(builder: ir.IRBuilder, at: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(_pointer(builder, at, kind), align=1)


def emit_write(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(at, value.type.as_pointer()), align=1)


def emit_prefetch(builder: ir.IRBuilder, at: ir.Value) -> None:
    for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
    pointer = _pointer(builder, at, I8)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_every_cache, as_data)


def emit_read_bf16s(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    wide = builder.zext(emit_read(builder, at, ir.VectorType(I16, LANES)), INTS)
    return builder.bitcast(builder.shl(wide, constant(INTS, 16)), FLOATS)


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, lanes: Sequence[int], b: ir.Value = None) -> ir.Value:
    return builder.shuffle_vector(a, a if b is None else b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return emit_shuffle(builder, single, [0] * LANES)


def emit_join(builder: ir.IRBuilder, parts: Sequence[ir.Value]) -> ir.Value:
    """Put 1, 2 or 4 vectors end to end."""
    if len(parts) == 1:
        return parts[0]
    low = emit_join(builder, parts[: len(parts) // 2])
    high = emit_join(builder, parts[len(parts) // 2 :])
    return emit_shuffle(builder, low, range(2 * low.type.count), high)


def emit_in_parts(builder: ir.IRBuilder, parts: int, emit: Callable[..., ir.Value], *values: ir.Value) -> ir.Value:
    """Apply an instruction for narrower registers to each of some equal parts of the vectors."""

    def part(value: ir.Value, index: int) -> ir.Value:
        lanes = value.type.count // parts
        return emit_shuffle(builder, value, range(index * lanes, (index + 1) * lanes))

    return emit_join(builder, [emit(*(part(value, index) for value in values)) for index in range(parts)])


def emit_offset(builder: ir.IRBuilder, base: ir.Value, offset: int) -> ir.Value:
    return builder.add(base, I64(offset))


def constant(kind: ir.VectorType, *values: float) -> ir.Value:
    """A vector that repeats the values."""
    return ir.Constant(kind, list(values) * (kind.count // len(values)))


@operation(vector, types.float32)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(builder, value)


@operation(vector, address)
def load(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return emit_read(builder, at, FLOATS)


@operation(vector, address)
def load_bf16(builder: ir.IRBuilder, at: ir.Value) -> ir.Value:
    return emit_read_bf16s(builder, at)


@operation(types.void, address, vector)
def store(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    emit_write(builder, at, value)


@operation(types.void, address, types.float32)
def write_bf16(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    rounded = builder.lshr(builder.add(builder.bitcast(value, I32), I32(0x8000)), I32(16))
    emit_write(builder, at, builder.trunc(rounded, I16))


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
