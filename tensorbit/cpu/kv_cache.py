"""The KV cache of a Llama token step: rotary positions, writing to it, and attention. Operands are addresses.

A head's cache is its keys as [positions / 16, width, 16], so that 16 scores come from one vector, followed by
its values as [positions, width rounded up to 32]. Each number has `size` bytes: fp32, or bf16.
"""

from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, routine
from tensorbit.cpu.simd import LANES, Four, Vector, floats, fma, load, multiply, splat
from tensorbit.cpu.transformer import exponentiate, normalise
from tensorbit.pattern import Array

PAIR = 2 * LANES  # the capacity and the values' width are multiples of it
QUERIES = 4  # that share one reading of the cache
AHEAD = 4096  # bytes to prefetch ahead


class Batch(NamedTuple):
    """What changes from one run of a program to the next."""

    tokens: int
    places: int  # [tokens, 3]: each token's position, and its cache's address and capacity


class Step(NamedTuple):
    """One sequence's part of a batch. Its tokens lie side by side."""

    position: int  # of the batch's first token, were that one of them
    cache: int
    capacity: int


class Heads(NamedTuple):
    first: int  # key head
    last: int
    first_token: int
    last_token: int
    q: int
    k: int
    v: int
    angles: int
    q_norm: int
    k_norm: int
    heads: int
    kv_heads: int
    width: int
    slot: int  # of the block's first key head, in the cache
    size: int
    window: int  # 0 if it does not slide


FIELDS = len(Heads._fields)


def cache_numbers(width: int, capacity: int) -> int:
    """For one key head."""
    return capacity * (width + -width % PAIR + width)


def scratch_floats(width: int, capacity: int) -> int:
    return QUERIES * (capacity + width + PAIR)


@helper
def cached(at: int, size: int) -> Vector:
    return simd.load_bf16(at) if size == 2 else load(at)


@helper
def _write(at: int, index: int, value: float, size: int) -> None:
    if size == 2:
        simd.write_bf16(at + 2 * index, value)
    else:
        floats(at)[index] = value


@helper
def _step(batch: Batch, token: int) -> Step:
    at = batch.places + 24 * token
    return Step(simd.atomic_read(at) - token, simd.atomic_read(at + 8), simd.atomic_read(at + 16))


@helper
def _head_cache(op: Heads, step: Step, head: int) -> tuple[int, int, int]:
    padded = (op.width + PAIR - 1) // PAIR * PAIR
    keys = step.cache + op.size * (op.slot + head) * step.capacity * (op.width + padded)
    return keys, keys + op.size * step.capacity * op.width, padded


@helper
def _rotate(at: int, weight: int, angles: int, width: int, epsilon: float) -> None:
    if weight:
        normalise(at, weight, at, width, epsilon)
    half = width // 2
    for i in range(0, half - LANES + 1, LANES):
        low, high = load(at + 4 * i), load(at + 4 * (half + i))
        cos, sin = load(angles + 4 * i), load(angles + 4 * (half + i))
        simd.store(at + 4 * i, fma(low, cos, multiply(multiply(high, sin), splat(-1))))
        simd.store(at + 4 * (half + i), fma(high, cos, multiply(low, sin)))
    x, c, s = floats(at), floats(angles), floats(angles + 4 * half)
    for i in range(half - half % LANES, half):
        x[i], x[half + i] = x[i] * c[i] - x[half + i] * s[i], x[half + i] * c[i] + x[i] * s[i]


@routine
def remember(raw: Array, batch: Batch, epsilon: float) -> None:
    """Rotate the queries and keys of some tokens, and put their keys and values in the cache."""
    op = Heads(*to_fixed_tuple(raw[1:], FIELDS))
    width = op.width
    for token in range(op.first_token, min(op.last_token, batch.tokens)):
        step = _step(batch, token)
        turn, place, group = op.angles + 4 * token * width, step.position + token, op.heads // op.kv_heads
        for head in range(op.first * group, op.last * group):
            _rotate(op.q + 4 * (token * op.heads + head) * width, op.q_norm, turn, width, epsilon)
        for head in range(op.first, op.last):
            offset = 4 * (token * op.kv_heads + head) * width
            _rotate(op.k + offset, op.k_norm, turn, width, epsilon)
            keys, values, padded = _head_cache(op, step, head)
            for i in range(width):
                _write(keys, (place // LANES * width + i) * LANES + place % LANES, floats(op.k + offset)[i], op.size)
            for i in range(width):
                _write(values, place * padded + i, floats(op.v + offset)[i], op.size)


@helper
def _added(sums: Four, rows: tuple[int, int, int, int], index: int, vector: Vector) -> Four:
    """Each of four sums, plus the vector times a number from its own row."""
    return (
        fma(splat(floats(rows[0])[index]), vector, sums[0]),
        fma(splat(floats(rows[1])[index]), vector, sums[1]),
        fma(splat(floats(rows[2])[index]), vector, sums[2]),
        fma(splat(floats(rows[3])[index]), vector, sums[3]),
    )


@helper
def combine(
    rows: tuple[int, int, int, int], span: tuple[int, int], at: int, steps: tuple[int, int, int], size: int
) -> tuple[Four, Four]:
    """For each row, the sums over `span` of its numbers times two columns of cached vectors.

    `steps` are the bytes from one vector to the next, to the second column, and to what is prefetched.
    """
    low = high = (splat(0), splat(0), splat(0), splat(0))
    for index in range(span[0], span[1]):
        here = at + index * steps[0]
        simd.prefetch(here + steps[2])
        simd.prefetch(here + steps[1] + steps[2])
        low, high = (
            _added(low, rows, index, cached(here, size)),
            _added(high, rows, index, cached(here + steps[1], size)),
        )
    return low, high


@helper
def store_sums(at: int, stride: int, sums: tuple[Four, Four]) -> None:
    for row in range(QUERIES):
        simd.store(at + row * stride, sums[0][row])
        simd.store(at + row * stride + 4 * LANES, sums[1][row])


@helper
def _query(op: Heads, head: int, index: int) -> tuple[int, int]:
    """A key head's queries go token by token. Returns one's token and address."""
    group = op.heads // op.kv_heads
    return index // group, op.q + 4 * op.width * (index // group * op.heads + head * group + index % group)


@helper
def _attend_four(op: Heads, step: Step, head: int, first: int, count: int, scratch: int, size: int) -> None:
    keys, values, padded = _head_cache(op, step, head)
    last, row, tile = first + count - 1, 4 * step.capacity, size * LANES * op.width
    (earliest, a), (latest, d) = _query(op, head, first), _query(op, head, last)
    queries = a, _query(op, head, min(first + 1, last))[1], _query(op, head, min(first + 2, last))[1], d
    stop, mixed = step.position + latest + 1, scratch + QUERIES * row
    start = max(0, step.position + earliest + 1 - op.window) if op.window else 0
    for place in range(start - start % PAIR, stop, PAIR):
        sums = combine(queries, (0, op.width), keys + place // LANES * tile, (size * LANES, tile, 2 * tile), size)
        store_sums(scratch + 4 * place, row, sums)
    masses = splat(1)
    for query in range(count):
        own_stop, scores = step.position + _query(op, head, first + query)[0] + 1, scratch + query * row
        own_start = max(0, own_stop - op.window) if op.window else 0
        mass = exponentiate(scores + 4 * own_start, own_stop - own_start, np.float32(1 / np.sqrt(op.width)))
        masses = simd.with_lane(masses, query, mass)
        for place in range(start, own_start):
            floats(scores)[place] = 0
        for place in range(own_stop, stop):
            floats(scores)[place] = 0
    shares = scratch, scratch + row, scratch + 2 * row, scratch + 3 * row
    for i in range(0, padded, PAIR):
        sums = combine(shares, (start, stop), values + size * i, (size * padded, size * LANES, AHEAD), size)
        store_sums(mixed + 4 * i, 4 * padded, sums)
    for query in range(count):
        out, share = floats(_query(op, head, first + query)[1]), np.float32(1) / simd.lane(masses, query)
        for i in range(op.width):
            out[i] = floats(mixed)[query * padded + i] * share


@routine
def attend(raw: Array, batch: Batch, scratch: int) -> None:
    """Attention for some key heads and tokens. The result takes the query's place."""
    op = Heads(*to_fixed_tuple(raw[1:], FIELDS))
    group, start, end = op.heads // op.kv_heads, op.first_token, min(op.last_token, batch.tokens)
    while start < end:
        step, stop = _step(batch, start), start + 1
        while stop < end and _step(batch, stop).cache == step.cache:
            stop += 1
        for head in range(op.first, op.last):
            for first in range(group * start, group * stop, QUERIES):
                if op.size == 2:
                    _attend_four(op, step, head, first, min(QUERIES, group * stop - first), scratch, 2)
                else:
                    _attend_four(op, step, head, first, min(QUERIES, group * stop - first), scratch, 4)
        start = stop
