"""The KV cache of a Llama token step: rotary positions, writing to it, and attention. Operands are addresses.

A head's cache is its keys as [positions / 16, width, 16], so that 16 scores come from one vector, followed by
its values as [positions, width rounded up to 32]. Each number has `size` bytes: fp32, or bf16.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorbit.cpu import simd
from tensorbit.cpu.jit import OpKernel, helper, routine
from tensorbit.cpu.simd import LANES, Four, Vector, floats, fma, load, multiply, splat
from tensorbit.cpu.transformer import exponentiate, normalise
from tensorbit.pattern import ceil_div

PAIR = 2 * LANES  # the capacity and the values' width are multiples of it
QUERIES = 4  # that share one reading of the cache
AHEAD = 4096  # bytes to prefetch ahead


class SequenceState(NamedTuple):
    """One sequence's part of a batch. Its tokens lie side by side."""

    position: int  # of the batch's first token, were that one of them
    cache: int
    capacity: int


class Heads(NamedTuple):
    """The op that remembers, or attends, for some key heads and tokens."""

    first: int  # key head
    last: int
    first_token: int
    last_token: int
    q: int
    k: int
    v: int
    angles: int  # [tokens, width]
    rotated: int  # how many of a head's channels RoPE turns
    q_norm: int
    k_norm: int
    heads: int
    kv_heads: int
    width: int
    slot: int  # of the block's first key head, in the cache
    size: int  # bytes of a cached number
    window: int  # 0 if it does not slide
    places: int  # [tokens, 3]: each token's position, and its cache's address and capacity
    epsilon: int  # the address of an fp32


_read_heads = simd.reader(Heads)


def cache_numbers(width: int, capacity: int) -> int:
    """The numbers that one key head's keys and padded values take."""
    return capacity * (width + ceil_div(width, PAIR) * PAIR)


def scratch_floats(width: int, capacity: int) -> int:
    return QUERIES * (capacity + width + PAIR)


@helper
def load_cached(at: int, size: int) -> Vector:
    return simd.load_bf16(at) if size == 2 else load(at)


@helper
def _write(at: int, index: int, value: float, size: int) -> None:
    if size == 2:
        simd.write_bf16(at + 2 * index, value)
    else:
        floats(at)[index] = value


@helper
def _sequence(op: Heads, token: int) -> SequenceState:
    at = op.places + 24 * token
    return SequenceState(simd.atomic_read(at) - token, simd.atomic_read(at + 8), simd.atomic_read(at + 16))


@helper
def _head_cache(op: Heads, sequence: SequenceState, head: int) -> tuple[int, int, int]:
    """The addresses of a head's keys and values, and the values' padded width."""
    padded = (op.width + PAIR - 1) // PAIR * PAIR
    keys = sequence.cache + op.size * (op.slot + head) * sequence.capacity * (op.width + padded)
    return keys, keys + op.size * sequence.capacity * op.width, padded


@routine
def _rotate(at: int, norm_weight: int, angles: int, rotated: int, width: int, epsilon: int) -> None:
    """Apply RoPE to one head in place, after its norm if it has one. `angles` are cosines, and then sines."""
    if norm_weight:
        normalise(at, norm_weight, at, width, epsilon)
    half = rotated // 2
    for i in range(0, half - LANES + 1, LANES):
        low, high = load(at + 4 * i), load(at + 4 * (half + i))
        cos, sin = load(angles + 4 * i), load(angles + 4 * (half + i))
        simd.store(at + 4 * i, fma(low, cos, multiply(multiply(high, sin), splat(-1))))
        simd.store(at + 4 * (half + i), fma(high, cos, multiply(low, sin)))
    x = floats(at)
    cosines, sines = floats(angles), floats(angles + 4 * half)
    for i in range(half - half % LANES, half):
        x[i], x[half + i] = x[i] * cosines[i] - x[half + i] * sines[i], x[half + i] * cosines[i] + x[i] * sines[i]


@OpKernel
def remember(fields: int, tokens: int, _scratch: int) -> None:
    """Rotate the queries and keys of some tokens, and put their keys and values in the cache."""
    op = _read_heads(fields)
    width = op.width
    group = op.heads // op.kv_heads
    for token in range(op.first_token, min(op.last_token, tokens)):
        sequence = _sequence(op, token)
        angles = op.angles + 4 * token * width
        position = sequence.position + token
        for head in range(op.first * group, op.last * group):
            _rotate(op.q + 4 * (token * op.heads + head) * width, op.q_norm, angles, op.rotated, width, op.epsilon)
        for head in range(op.first, op.last):
            offset = 4 * (token * op.kv_heads + head) * width
            _rotate(op.k + offset, op.k_norm, angles, op.rotated, width, op.epsilon)
            keys, values, padded = _head_cache(op, sequence, head)
            for i in range(width):
                index = (position // LANES * width + i) * LANES + position % LANES
                _write(keys, index, floats(op.k + offset)[i], op.size)
            for i in range(width):
                _write(values, position * padded + i, floats(op.v + offset)[i], op.size)


@helper
def _add_scaled(sums: Four, rows: tuple[int, int, int, int], index: int, vector: Vector) -> Four:
    """Each of four sums, plus the vector times a number from its own row."""
    return (
        fma(splat(floats(rows[0])[index]), vector, sums[0]),
        fma(splat(floats(rows[1])[index]), vector, sums[1]),
        fma(splat(floats(rows[2])[index]), vector, sums[2]),
        fma(splat(floats(rows[3])[index]), vector, sums[3]),
    )


@helper
def combine(
    rows: tuple[int, int, int, int], start: int, stop: int, at: int, stride: int, gap: int, ahead: int, size: int
) -> tuple[Four, Four]:
    """For each of four rows, add up its numbers from `start` to `stop` times two columns of cached vectors.

    In bytes, a column's vectors are `stride` apart, the second column is `gap` further on, and `ahead` is prefetched.
    """
    low = high = (splat(0), splat(0), splat(0), splat(0))
    for index in range(start, stop):
        here = at + index * stride
        simd.prefetch(here + ahead)
        simd.prefetch(here + gap + ahead)
        low = _add_scaled(low, rows, index, load_cached(here, size))
        high = _add_scaled(high, rows, index, load_cached(here + gap, size))
    return low, high


@helper
def store_sums(at: int, stride: int, sums: tuple[Four, Four]) -> None:
    for row in range(QUERIES):
        simd.store(at + row * stride, sums[0][row])
        simd.store(at + row * stride + 4 * LANES, sums[1][row])


@helper
def _query(op: Heads, head: int, index: int) -> tuple[int, int]:
    """The token and the address of one of a key head's queries, which go token by token."""
    group = op.heads // op.kv_heads
    token = index // group
    return token, op.q + 4 * op.width * (token * op.heads + head * group + index % group)


@helper
def _attend_four(
    op: Heads, sequence: SequenceState, head: int, first: int, count: int, scratch: int, size: int
) -> None:
    """Attend for `count` queries of a key head. The scratch holds a row of scores for each, and then their outputs."""
    keys, values, padded = _head_cache(op, sequence, head)
    row_bytes = 4 * sequence.capacity
    outputs = scratch + QUERIES * row_bytes
    last = first + count - 1
    first_token, first_query = _query(op, head, first)
    last_token, last_query = _query(op, head, last)
    # With fewer than four, the last is repeated.
    queries = (
        first_query,
        _query(op, head, min(first + 1, last))[1],
        _query(op, head, min(first + 2, last))[1],
        last_query,
    )
    start = max(0, sequence.position + first_token + 1 - op.window) if op.window else 0
    stop = sequence.position + last_token + 1

    tile_bytes = size * LANES * op.width  # the keys of 16 positions
    for position in range(start - start % PAIR, stop, PAIR):
        tile = keys + position // LANES * tile_bytes
        sums = combine(queries, 0, op.width, tile, size * LANES, tile_bytes, 2 * tile_bytes, size)
        store_sums(scratch + 4 * position, row_bytes, sums)

    denominators = splat(1)
    for query in range(count):
        scores = scratch + query * row_bytes
        seen_stop = sequence.position + _query(op, head, first + query)[0] + 1
        seen_start = max(0, seen_stop - op.window) if op.window else 0
        total = exponentiate(scores + 4 * seen_start, seen_stop - seen_start, np.float32(1 / np.sqrt(op.width)))
        denominators = simd.with_lane(denominators, query, total)
        for position in range(start, seen_start):
            floats(scores)[position] = 0
        for position in range(seen_stop, stop):
            floats(scores)[position] = 0

    numerators = scratch, scratch + row_bytes, scratch + 2 * row_bytes, scratch + 3 * row_bytes
    for i in range(0, padded, PAIR):
        sums = combine(numerators, start, stop, values + size * i, size * padded, size * LANES, AHEAD, size)
        store_sums(outputs + 4 * i, 4 * padded, sums)
    for query in range(count):
        out = floats(_query(op, head, first + query)[1])
        scale = np.float32(1) / simd.lane(denominators, query)
        for i in range(op.width):
            out[i] = floats(outputs)[query * padded + i] * scale


@cache
def attention_kernel(size: int) -> OpKernel:
    """For cached numbers of `size` bytes."""

    def attend(fields: int, tokens: int, scratch: int) -> None:
        """Attention for some key heads and tokens. The result takes the query's place."""
        op = _read_heads(fields)
        group = op.heads // op.kv_heads
        start = op.first_token
        end = min(op.last_token, tokens)
        while start < end:  # one sequence's tokens at a time
            sequence = _sequence(op, start)
            stop = start + 1
            while stop < end and _sequence(op, stop).cache == sequence.cache:
                stop += 1
            for head in range(op.first, op.last):
                for first in range(group * start, group * stop, QUERIES):
                    _attend_four(op, sequence, head, first, min(QUERIES, group * stop - first), scratch, size)
            start = stop

    return OpKernel(attend, variant=size)
