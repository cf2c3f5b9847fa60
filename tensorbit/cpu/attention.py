"""One token's attention for a large batch. torch spends ten times as long on these many small products."""

import numpy as np
from numba import prange

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, kernel, routine
from tensorbit.cpu.kv_cache import AHEAD, PAIR, QUERIES, cached, combine, store_sums
from tensorbit.cpu.simd import LANES, floats, fma, load, splat
from tensorbit.cpu.transformer import exponentiate
from tensorbit.pattern import Array


@helper
def _four(queries: int, count: int, keys: int, values: int, shape: tuple[int, int], size: int, scratch: int) -> None:
    """Up to four queries of one key head. The results take their places."""
    (length, width), row = shape, 4 * shape[0]
    own = (
        queries,
        queries + 4 * width * min(1, count - 1),
        queries + 4 * width * min(2, count - 1),
        queries + 4 * width * (count - 1),
    )
    for place in range(length):
        a = b = c = d = splat(0)
        for i in range(0, width, LANES):
            at = size * (place * width + i)
            simd.prefetch(keys + at + AHEAD)
            simd.prefetch(values + at)
            key = cached(keys + at, size)
            a, b = fma(load(own[0] + 4 * i), key, a), fma(load(own[1] + 4 * i), key, b)
            c, d = fma(load(own[2] + 4 * i), key, c), fma(load(own[3] + 4 * i), key, d)
        for query, dot in enumerate((a, b, c, d)):
            floats(scratch + query * row)[place] = simd.total(dot)
    masses, mixed = splat(1), scratch + QUERIES * row
    for query in range(count):
        masses = simd.with_lane(masses, query, exponentiate(scratch + query * row, length, np.float32(1)))
    for i in range(0, width, PAIR):
        shares = scratch, scratch + row, scratch + 2 * row, scratch + 3 * row
        store_sums(
            mixed + 4 * i,
            4 * width,
            combine(shares, (0, length), values + size * i, (size * width, size * LANES, 0), size),
        )
    for query in range(count):
        share = splat(1 / simd.lane(masses, query))
        for i in range(query * width, (query + 1) * width, LANES):
            simd.store(queries + 4 * i, simd.multiply(load(mixed + 4 * i), share))


@routine
def _head(queries: Array, keys: Array, values: Array) -> None:
    scratch = np.zeros(QUERIES * (len(keys) + keys.shape[1]), np.float32)
    held = np.int64(keys.ctypes.data), np.int64(values.ctypes.data), keys.shape
    for first in range(0, len(queries), QUERIES):
        at, count = np.int64(queries[first].ctypes.data), min(QUERIES, len(queries) - first)
        if keys.itemsize == 2:
            _four(at, count, held[0], held[1], held[2], 2, np.int64(scratch.ctypes.data))
        else:
            _four(at, count, held[0], held[1], held[2], 4, np.int64(scratch.ctypes.data))
        scratch[0] = 0  # keeps it alive, since `_four` has only its address


@kernel(parallel=True)
def attend(queries: Array, keys: Array, values: Array) -> None:
    """In place on scaled fp32 `queries` [rows, key heads, heads of each, width], where 32 divides the width.

    `keys` and `values` are [rows, key heads, positions, width], in fp32 or as the bits of bf16.
    """
    rows, heads = queries.shape[:2]
    for pair in prange(rows * heads):
        row, head = pair // heads, pair % heads
        _head(queries[row, head], keys[row, head], values[row, head])
