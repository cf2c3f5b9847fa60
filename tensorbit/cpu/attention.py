"""One token's attention for a large batch. torch spends ten times as long on these many small products."""

import numpy as np
from numba import prange

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, kernel, routine
from tensorbit.cpu.simd import LANES, Vector, fma, load, splat
from tensorbit.cpu.transformer import exponentiate
from tensorbit.pattern import Array

AHEAD = 1024  # bytes to prefetch


@helper
def _cached(at: int, size: int) -> Vector:
    return simd.load_bf16(at) if size == 2 else load(at)


@routine
def _head(query: int, keys: int, values: int, size: int, width: int, scores: Array, scale: float) -> None:
    """The result takes the query's place."""
    for place in range(len(scores)):
        at, dot = keys + size * place * width, splat(0)
        for i in range(0, width, LANES):
            simd.prefetch(values + size * (place * width + i))
            simd.prefetch(at + size * i + AHEAD)
            dot = fma(load(query + 4 * i), _cached(at + size * i, size), dot)
        scores[place] = simd.total(dot)
    scores /= exponentiate(scores, scale)
    for i in range(0, width, 2 * LANES):
        low = high = splat(0)
        for place in range(len(scores)):
            at, share = values + size * (place * width + i), splat(scores[place])
            low, high = fma(share, _cached(at, size), low), fma(share, _cached(at + size * LANES, size), high)
        simd.store(query + 4 * i, low)
        simd.store(query + 4 * (i + LANES), high)


@kernel(parallel=True)
def attend(queries: Array, keys: Array, values: Array, scale: float) -> None:
    """In place on fp32 `queries` [rows, key heads, heads of each, width], where 32 divides the width.

    `keys` and `values` are [rows, key heads, positions, width], in fp32 or as the bits of bf16.
    """
    rows, heads, group, width = queries.shape
    for pair in prange(rows * heads):
        row, head, scores = pair // heads, pair % heads, np.empty(keys.shape[2], np.float32)
        cached = np.int64(keys[row, head].ctypes.data), np.int64(values[row, head].ctypes.data)
        for member in range(group):
            query = np.int64(queries[row, head, member].ctypes.data)
            _head(query, cached[0], cached[1], keys.itemsize, width, scores, np.float32(scale))
