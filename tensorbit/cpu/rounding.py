"""The rounding sweep of rounding_sweep.py, on vectors that hold one column of many rows."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from tensorbit.cpu.jit import NO_WRAPPERS, kernel
from tensorbit.cpu.simd import F32, I32, aligned_zeros, constant, emit_call, emit_read, emit_shuffle, operation
from tensorbit.pattern import Array, ceil_div
from tensorbit.rounding_sweep import CHUNK, LARGEST_GROUP, ROWS_AT_ONCE, Chunk, Grid, Lanes, make_sweep

FLOATS = ir.VectorType(F32, ROWS_AT_ONCE)
INTS = ir.VectorType(I32, ROWS_AT_ONCE)


class RowsType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tensorbit.Rows")


@register_model(RowsType)
class RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


number = RowsType()
array = types.float32[::1]


def _define(function: Callable[..., Any], instruction: str) -> None:
    """Give one of Python's operators its meaning for two vectors."""

    @type_callable(function)
    def result_type(_context: Any) -> Any:
        return lambda left, right: number if left == right == number else None

    @lower_builtin(function, number, number)
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, operands: Any) -> ir.Value:
        return getattr(builder, instruction)(*operands, flags=("contract",))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _element(builder: ir.IRBuilder, values: ir.Value, index: ir.Value) -> ir.Value:
    data = models.ArrayModel(numba.core.datamodel.default_manager, array).get(builder, values, "data")
    return builder.gep(data, [index])


@operation(number, array, types.int64)
def _read(builder: ir.IRBuilder, values: ir.Value, index: ir.Value) -> ir.Value:
    return emit_read(builder, _element(builder, values, index), FLOATS)


@operation(types.void, array, types.int64, number)
def _write(builder: ir.IRBuilder, values: ir.Value, index: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(_element(builder, values, index), FLOATS.as_pointer()), align=4)


@operation(number, types.float32)
def _splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(F32, 1), None), value, I32(0))
    return emit_shuffle(builder, single, [0] * ROWS_AT_ONCE)


@operation(number, number, number, number, number)
def _if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@operation(number, number)
def _nearest_integer(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.rint.v{ROWS_AT_ONCE}f32", FLOATS, value)


@operation(number, number)
def _nearest_bf16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    raised = builder.add(builder.bitcast(value, INTS), constant(INTS, 0x8000))
    return builder.bitcast(builder.and_(raised, constant(INTS, -0x10000)), FLOATS)


def _compile(function: Callable[..., Any]) -> Any:
    """No array is made or freed inside, so counting references to them would only cost time."""
    return numba.njit(forceinline=True, error_model="numpy", _nrt=False, **NO_WRAPPERS)(function)


_sweep = make_sweep(Lanes(ROWS_AT_ONCE, _compile, _read, _write, _splat, _if_less, _nearest_integer, _nearest_bf16))


@kernel()
def _sweep_rows(chunk: Chunk, grid: Grid, first: int, last: int, current: Array, wanted: Array) -> None:
    for row in range(first, last, ROWS_AT_ONCE):
        _sweep(chunk, grid, row, current, wanted)


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def round_chunk(chunk: Chunk, grid: Grid, threads: int) -> None:
    rows = len(chunk.losses)
    rows_each = ceil_div(rows // ROWS_AT_ONCE, threads) * ROWS_AT_ONCE

    def sweep_from(first: int) -> None:
        current = aligned_zeros(CHUNK * ROWS_AT_ONCE, np.float32)
        wanted = aligned_zeros(LARGEST_GROUP * ROWS_AT_ONCE, np.float32)
        _sweep_rows(chunk, grid, first, min(first + rows_each, rows), current, wanted)

    list(_pool(threads).map(sweep_from, range(0, rows, rows_each)))
