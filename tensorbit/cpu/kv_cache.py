"""The KV cache of a Llama token step: rotary positions, writing to it, and attention. Operands are addresses.

A head's cache is its keys as [positions / 16, width, 16], so that 16 scores come from one vector, followed by
its values as [positions, width rounded up to 32]. The capacity is a multiple of 32 too.
Each number has `size` bytes: fp32, or bf16.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorbit.cpu import simd
from tensorbit.cpu.jit import OpKernel, helper, routine
from tensorbit.cpu.simd import LANES, floats, fma, load, multiply, splat
from tensorbit.cpu.transformer import exponentiate, normalise
from tensorbit.cpu.weighted_sums import FEW_ROWS, MANY_ROWS, PAIR, Columns, Rows, weighted_sums
from tensorbit.pattern import ceil_div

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
    return MANY_ROWS * (capacity + LANES + width + PAIR)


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
def _query(op: Heads, head: int, index: int) -> tuple[int, int]:
    """The token and the address of one of a key head's queries, which go token by token."""
    group = op.heads // op.kv_heads
    token = index // group
    return token, op.q + 4 * op.width * (token * op.heads + head * group + index % group)


@helper
def _scale(source: int, gain: float, target: int, count: int) -> None:
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        simd.store(target + 4 * i, multiply(load(source + 4 * i), splat(gain)))
    for i in range(whole, count):
        floats(target)[i] = floats(source)[i] * gain


@helper
def _attend(op: Heads, sequence: SequenceState, head: int, first: int, count: int, scratch: int, size: int) -> None:
    """Attend for `count` queries of a key head, which share one reading of its cache.

    The scratch holds a row of scores for each, and then a vector for each: first the query, and later its output.
    """
    keys, values, padded = _head_cache(op, sequence, head)
    rows = FEW_ROWS if count <= FEW_ROWS else MANY_ROWS
    row_bytes = 4 * (sequence.capacity + LANES)
    vectors = scratch + rows * row_bytes
    for i in range(count * padded, rows * padded):
        floats(vectors)[i] = 0
    for query in range(count):
        _scale(_query(op, head, first + query)[1], np.float32(1), vectors + 4 * query * padded, op.width)
    first_token = _query(op, head, first)[0]
    last_token = _query(op, head, first + count - 1)[0]
    start = max(0, sequence.position + first_token + 1 - op.window) if op.window else 0
    stop = sequence.position + last_token + 1

    queries = Rows(vectors, 4 * padded, rows)
    tile_bytes = size * LANES * op.width  # the keys of 16 positions
    for position in range(start - start % PAIR, stop, PAIR):
        tile = keys + position // LANES * tile_bytes
        two_tiles = Columns(tile, stride=size * LANES, gap=tile_bytes, ahead=2 * tile_bytes, size=size)
        weighted_sums(queries, (0, op.width), two_tiles, Rows(scratch + 4 * position, row_bytes, rows))

    denominators = splat(1)
    for query in range(count):
        scores = scratch + query * row_bytes
        seen_stop = sequence.position + _query(op, head, first + query)[0] + 1
        seen_start = max(0, seen_stop - op.window) if op.window else 0
        total = exponentiate(scores + 4 * seen_start, seen_stop - seen_start, np.float32(1 / np.sqrt(op.width)))
        denominators = simd.with_lane(denominators, query, total)
        for position in range(start, seen_start):
            floats(scores)[position] = 0
        simd.store(scores + 4 * seen_stop, splat(0))  # which covers the later queries' tokens

    numerators = Rows(scratch, row_bytes, rows)
    for i in range(0, padded, PAIR):
        channels = Columns(values + size * i, stride=size * padded, gap=size * LANES, ahead=AHEAD, size=size)
        weighted_sums(numerators, (start, stop), channels, Rows(vectors + 4 * i, 4 * padded, rows))
    for query in range(count):
        gain = np.float32(1) / simd.lane(denominators, query)
        _scale(vectors + 4 * query * padded, gain, _query(op, head, first + query)[1], op.width)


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
                for first in range(group * start, group * stop, MANY_ROWS):
                    _attend(op, sequence, head, first, min(MANY_ROWS, group * stop - first), scratch, size)
            start = stop

    return OpKernel(attend, variant=size)
