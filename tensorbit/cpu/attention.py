"""One token's attention for a large batch. torch spends ten times as long on these many small products."""

import numpy as np
from numba import prange

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, kernel, routine
from tensorbit.cpu.kv_cache import AHEAD
from tensorbit.cpu.simd import LANES, floats, fma, load, splat
from tensorbit.cpu.transformer import exponentiate
from tensorbit.cpu.weighted_sums import FEW_ROWS, PAIR, Columns, Rows, weighted_sums
from tensorbit.pattern import Array


@helper
def _attend_four(
    queries: int, count: int, keys: int, values: int, shape: tuple[int, int], size: int, scratch: int
) -> None:
    """Attend for up to four queries of one key head. The results take their places."""
    length, width = shape
    row_bytes = 4 * (length + LANES)  # of one query's scores, and what `exponentiate` overwrites
    query_at = (  # with fewer than four, the last is repeated
        queries,
        queries + 4 * width * min(1, count - 1),
        queries + 4 * width * min(2, count - 1),
        queries + 4 * width * (count - 1),
    )
    for position in range(length):
        dot0 = dot1 = dot2 = dot3 = splat(0)
        for i in range(0, width, LANES):
            offset = size * (position * width + i)
            simd.prefetch(keys + offset + AHEAD)
            simd.prefetch(values + offset)
            key = simd.load_bf16(keys + offset) if size == 2 else load(keys + offset)
            dot0 = fma(load(query_at[0] + 4 * i), key, dot0)
            dot1 = fma(load(query_at[1] + 4 * i), key, dot1)
            dot2 = fma(load(query_at[2] + 4 * i), key, dot2)
            dot3 = fma(load(query_at[3] + 4 * i), key, dot3)
        for query, dot in enumerate((dot0, dot1, dot2, dot3)):
            floats(scratch + query * row_bytes)[position] = simd.total(dot)

    denominators = splat(1)
    for query in range(count):
        total = exponentiate(scratch + query * row_bytes, length, np.float32(1))
        denominators = simd.with_lane(denominators, query, total)

    outputs = scratch + FEW_ROWS * row_bytes
    numerators = Rows(scratch, row_bytes, FEW_ROWS)
    for i in range(0, width, PAIR):
        channels = Columns(values + size * i, stride=size * width, gap=size * LANES, ahead=0, size=size)
        weighted_sums(numerators, (0, length), channels, Rows(outputs + 4 * i, 4 * width, FEW_ROWS))
    for query in range(count):
        scale = splat(1 / simd.lane(denominators, query))
        for i in range(query * width, (query + 1) * width, LANES):
            simd.store(queries + 4 * i, simd.multiply(load(outputs + 4 * i), scale))


@routine
def _attend_head(queries: Array, keys: Array, values: Array) -> None:
    scratch = np.zeros(FEW_ROWS * (len(keys) + LANES + keys.shape[1]), np.float32)
    keys_at, values_at = np.int64(keys.ctypes.data), np.int64(values.ctypes.data)
    for first in range(0, len(queries), FEW_ROWS):
        queries_at = np.int64(queries[first].ctypes.data)
        count = min(FEW_ROWS, len(queries) - first)
        if keys.itemsize == 2:  # as a constant, so that each size gets loops of its own
            _attend_four(queries_at, count, keys_at, values_at, keys.shape, 2, np.int64(scratch.ctypes.data))
        else:
            _attend_four(queries_at, count, keys_at, values_at, keys.shape, 4, np.int64(scratch.ctypes.data))
        scratch[0] = 0  # keeps it alive, since `_attend_four` has only its address


@kernel(parallel=True)
def attend(queries: Array, keys: Array, values: Array) -> None:
    """Attend in place on scaled fp32 `queries` [rows, key heads, heads of each, width], where 32 divides the width.

    `keys` and `values` are [rows, key heads, positions, width], in fp32 or as the bits of bf16.
    """
    rows, heads = queries.shape[:2]
    for pair in prange(rows * heads):
        row, head = pair // heads, pair % heads
        _attend_head(queries[row, head], keys[row, head], values[row, head])
