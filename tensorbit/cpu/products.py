"""out[token, first:last] += inputs[token] @ weights[first:last].T, from stored weights.

Every operand is an address. `kind` is the weights' index in PACKABLE; `product` passes it as a
constant, so that each type gets loops of its own.
"""

from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tensorbit.cpu import simd
from tensorbit.cpu.jit import helper, routine
from tensorbit.cpu.simd import Four, Vector, add, floats, fma, load, pick, shift, splat
from tensorbit.pattern import TILE, Array

BF16, FP16, FP32 = range(3)
AHEAD = 2048  # bytes to prefetch ahead: the hardware's prefetcher stops at each page


class Fields(NamedTuple):
    """A product's op, after its code."""

    first: int  # row
    last: int
    kind: int
    n: int
    m: int  # 0 if dense
    values: int
    positions: int
    columns: int
    x: int
    out: int
    stride: int  # of `out`, in floats
    onto: int  # add to what `out` holds


FIELDS = len(Fields._fields)


@helper
def _width(kind: int) -> int:
    return 4 if kind == FP32 else 2


@helper
def _one(kind: int, at: int) -> float:
    return simd.read_bf16(at) if kind == BF16 else simd.read_fp16(at) if kind == FP16 else floats(at)[0]


@helper
def _many(kind: int, at: int) -> Vector:
    return simd.load_bf16(at) if kind == BF16 else simd.load_fp16(at) if kind == FP16 else load(at)


@helper
def _pair(kind: int, at: int) -> tuple[Vector, Vector]:
    """The first and the second kept value of one group, for each row of a tile."""
    if kind == BF16:
        both = load(at)
        return simd.low_bf16(both), simd.high_bf16(both)
    a, b = _many(kind, at), _many(kind, at + TILE * _width(kind))
    return simd.evens(a, b), simd.odds(a, b)


@helper
def write_tile(at: int, sums: Vector, rows: int, onto: int) -> None:
    if rows >= TILE:
        simd.store(at, add(sums, load(at)) if onto else sums)
    else:
        for row in range(rows):
            floats(at)[row] = simd.lane(sums, row) + (floats(at)[row] if onto else np.float32(0))


@helper
def _group(kind: int, values: int, codes: Vector, x: int, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    simd.prefetch(values + AHEAD)
    if kind == FP32:
        simd.prefetch(values + AHEAD + 64)
    first, second = _pair(kind, values)
    return fma(first, pick(x, codes), a), fma(second, pick(x, shift(codes, 2)), b)


@helper
def _tile_one_token(kind: int, values: int, positions: int, groups: int, x: int) -> Vector:
    a = b = splat(0)
    size = 2 * TILE * _width(kind)
    for _ in range(groups // 8):
        codes = load(positions)
        simd.prefetch(positions + AHEAD // 4)
        for _ in range(8):
            a, b = _group(kind, values, codes, x, a, b)
            values, codes, x = values + size, shift(codes, 4), x + 16
        positions += 4 * TILE
    for g in range(groups % 8):
        a, b = _group(kind, values + g * size, shift(load(positions), 4 * g), x + 16 * g, a, b)
    return add(a, b)


@helper
def _picked(sums: Four, kept: Vector, codes: Vector, x: int, stride: int) -> Four:
    return (
        fma(kept, pick(x, codes), sums[0]),
        fma(kept, pick(x + stride, codes), sums[1]),
        fma(kept, pick(x + 2 * stride, codes), sums[2]),
        fma(kept, pick(x + 3 * stride, codes), sums[3]),
    )


@helper
def _tile_four_tokens(kind: int, values: int, positions: int, groups: int, x: int) -> Four:
    """It sums in the order of `_tile_one_token`, so that a token's result does not depend on its batch."""
    a = b = (splat(0), splat(0), splat(0), splat(0))
    for start in range(0, groups, 8):
        codes = load(positions + 8 * start)
        for _ in range(min(8, groups - start)):
            first, second = _pair(kind, values)
            a, b = _picked(a, first, codes, x, 16 * groups), _picked(b, second, shift(codes, 2), x, 16 * groups)
            values, codes, x = values + 2 * TILE * _width(kind), shift(codes, 4), x + 16
    return add(a[0], b[0]), add(a[1], b[1]), add(a[2], b[2]), add(a[3], b[3])


@helper
def _two_of_four(kind: int, op: Fields, tokens: int) -> None:
    first, last, _, _, _, values, positions, columns, x, out, stride, onto = op
    groups = columns // 4
    for row in range(first, last, TILE):
        tile = values + row * groups * 2 * _width(kind)
        codes, at = positions + row * ((groups + 7) // 8) * 4, out + 4 * row
        for token in range(0, tokens - 3, 4):
            sums = _tile_four_tokens(kind, tile, codes, groups, x + 4 * token * columns)
            for i in range(4):
                write_tile(at + 4 * (token + i) * stride, sums[i], last - row, onto)
        for token in range(tokens - tokens % 4, tokens):
            single = _tile_one_token(kind, tile, codes, groups, x + 4 * token * columns)
            write_tile(at + 4 * token * stride, single, last - row, onto)


@helper
def _any_pattern(kind: int, op: Fields, tokens: int) -> None:
    """Decode a row's values and columns once, then use them for every token."""
    first, last, _, n, m, values, positions, columns, x, out, stride, onto = op
    groups, per_word = columns // m, 32 // m
    words = (groups + per_word - 1) // per_word
    kept, where = np.empty(groups * n, np.float32), np.empty(groups * n, np.uint32)
    for row in range(first, last):
        tile, lane = row // TILE, row % TILE
        for word in range(words):
            mask = np.int64(simd.read_word(positions + 4 * ((tile * words + word) * TILE + lane)))
            for g in range(word * per_word, min(groups, (word + 1) * per_word)):
                at = values + ((tile * groups + g) * TILE + lane) * n * _width(kind)
                left, mask = mask, mask >> m
                for k in range(n):
                    kept[g * n + k] = _one(kind, at + k * _width(kind))
                    where[g * n + k] = g * m + min(simd.trailing_zeros(left), m - 1)
                    left &= left - 1
        for token in range(tokens):
            target = floats(out + 4 * (token * stride + row))
            target[0] = _gathered_dot(kept, where, x + 4 * token * columns) + (target[0] if onto else 0)


@routine
def _gathered_dot(kept: Array, where: Array, x: int) -> float:
    result = np.float32(0)
    for i in range(len(kept)):
        result += kept[i] * floats(x)[where[i]]
    return result


@helper
def _dense(kind: int, op: Fields, tokens: int) -> None:
    first, last, _, _, _, values, _, columns, x, out, stride, onto = op
    size, whole = _width(kind), columns - columns % 32
    for row in range(first, last):
        weights = values + row * columns * size
        for token in range(tokens):
            inputs, a, b = x + 4 * token * columns, splat(0), splat(0)
            for i in range(0, whole, 32):
                simd.prefetch(weights + i * size + AHEAD)
                a = fma(_many(kind, weights + i * size), load(inputs + 4 * i), a)
                b = fma(_many(kind, weights + (i + 16) * size), load(inputs + 4 * i + 64), b)
            result = simd.total(add(a, b))
            for i in range(whole, columns):
                result += _one(kind, weights + i * size) * floats(inputs)[i]
            target = floats(out + 4 * (token * stride + row))
            target[0] = result + target[0] if onto else result


@helper
def _by_pattern(kind: int, op: Fields, tokens: int) -> None:
    if op.m == 0:
        _dense(kind, op, tokens)
    else:
        _two_of_four(kind, op, tokens)


@routine
def product(raw: Array, tokens: int) -> None:
    op = Fields(*to_fixed_tuple(raw[1:], FIELDS))
    if op.m != 0 and not (op.n == 2 and op.m == 4):
        _any_pattern(op.kind, op, tokens)
    elif op.kind == BF16:
        _by_pattern(BF16, op, tokens)
    elif op.kind == FP16:
        _by_pattern(FP16, op, tokens)
    else:
        _by_pattern(FP32, op, tokens)
