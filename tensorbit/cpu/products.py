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


class Product(NamedTuple):
    """The op that multiplies `x` by some rows of a matrix of floats."""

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


FIELDS = len(Product._fields)


@helper
def _itemsize(kind: int) -> int:
    return 4 if kind == FP32 else 2


@helper
def _read(kind: int, at: int) -> float:
    if kind == BF16:
        return simd.read_bf16(at)
    if kind == FP16:
        return simd.read_fp16(at)
    return floats(at)[0]


@helper
def _load(kind: int, at: int) -> Vector:
    if kind == BF16:
        return simd.load_bf16(at)
    if kind == FP16:
        return simd.load_fp16(at)
    return load(at)


@helper
def _pair(kind: int, at: int) -> tuple[Vector, Vector]:
    """The first and the second kept value of one group, for each row of a tile."""
    if kind == BF16:
        both = load(at)
        return simd.low_bf16(both), simd.high_bf16(both)
    low_rows = _load(kind, at)
    high_rows = _load(kind, at + TILE * _itemsize(kind))
    return simd.evens(low_rows, high_rows), simd.odds(low_rows, high_rows)


@helper
def write_tile(at: int, sums: Vector, rows: int, onto: int) -> None:
    """Write a tile's sums, or add them `onto` what is there. `rows` are left in the matrix."""
    if rows >= TILE:
        simd.store(at, add(sums, load(at)) if onto else sums)
    else:
        for row in range(rows):
            floats(at)[row] = simd.lane(sums, row) + (floats(at)[row] if onto else np.float32(0))


@helper
def _add_group(
    kind: int, values: int, codes: Vector, x: int, first_sums: Vector, second_sums: Vector
) -> tuple[Vector, Vector]:
    """A group's two kept values each have a sum of their own, so that neither waits for the other."""
    simd.prefetch(values + AHEAD)
    if kind == FP32:
        simd.prefetch(values + AHEAD + 64)
    first, second = _pair(kind, values)
    return fma(first, pick(x, codes), first_sums), fma(second, pick(x, shift(codes, 2)), second_sums)


@helper
def _tile_one_token(kind: int, values: int, positions: int, groups: int, x: int) -> Vector:
    first_sums = second_sums = splat(0)
    group_bytes = 2 * TILE * _itemsize(kind)
    for _ in range(groups // 8):  # a word of positions covers eight groups
        codes = load(positions)
        simd.prefetch(positions + AHEAD // 4)
        for _ in range(8):
            first_sums, second_sums = _add_group(kind, values, codes, x, first_sums, second_sums)
            values += group_bytes
            codes = shift(codes, 4)
            x += 16
        positions += 4 * TILE
    for group in range(groups % 8):
        codes = shift(load(positions), 4 * group)
        at = values + group * group_bytes
        first_sums, second_sums = _add_group(kind, at, codes, x + 16 * group, first_sums, second_sums)
    return add(first_sums, second_sums)


@helper
def _add_picked(sums: Four, kept: Vector, codes: Vector, x: int, stride: int) -> Four:
    return (
        fma(kept, pick(x, codes), sums[0]),
        fma(kept, pick(x + stride, codes), sums[1]),
        fma(kept, pick(x + 2 * stride, codes), sums[2]),
        fma(kept, pick(x + 3 * stride, codes), sums[3]),
    )


@helper
def _tile_four_tokens(kind: int, values: int, positions: int, groups: int, x: int) -> Four:
    """It sums in the order of `_tile_one_token`, so that a token's result does not depend on its batch."""
    first_sums = second_sums = (splat(0), splat(0), splat(0), splat(0))
    token_bytes = 16 * groups
    for start in range(0, groups, 8):
        codes = load(positions + 8 * start)
        for _ in range(min(8, groups - start)):
            first, second = _pair(kind, values)
            first_sums = _add_picked(first_sums, first, codes, x, token_bytes)
            second_sums = _add_picked(second_sums, second, shift(codes, 2), x, token_bytes)
            values += 2 * TILE * _itemsize(kind)
            codes = shift(codes, 4)
            x += 16
    return (
        add(first_sums[0], second_sums[0]),
        add(first_sums[1], second_sums[1]),
        add(first_sums[2], second_sums[2]),
        add(first_sums[3], second_sums[3]),
    )


@helper
def _two_of_four(kind: int, op: Product, tokens: int) -> None:
    groups = op.columns // 4
    words = (groups + 7) // 8
    for row in range(op.first, op.last, TILE):
        values = op.values + row * groups * 2 * _itemsize(kind)
        positions = op.positions + row * words * 4
        out = op.out + 4 * row
        for token in range(0, tokens - 3, 4):
            sums = _tile_four_tokens(kind, values, positions, groups, op.x + 4 * token * op.columns)
            for i in range(4):
                write_tile(out + 4 * (token + i) * op.stride, sums[i], op.last - row, op.onto)
        for token in range(tokens - tokens % 4, tokens):
            single = _tile_one_token(kind, values, positions, groups, op.x + 4 * token * op.columns)
            write_tile(out + 4 * token * op.stride, single, op.last - row, op.onto)


@helper
def _any_pattern(kind: int, op: Product, tokens: int) -> None:
    """Decode a row's values and columns once, then use them for every token."""
    n, m = op.n, op.m
    groups = op.columns // m
    per_word = 32 // m
    words = (groups + per_word - 1) // per_word
    kept = np.empty(groups * n, np.float32)
    kept_columns = np.empty(groups * n, np.uint32)
    for row in range(op.first, op.last):
        tile, lane = row // TILE, row % TILE
        for word in range(words):
            codes = np.int64(simd.read_word(op.positions + 4 * ((tile * words + word) * TILE + lane)))
            for group in range(word * per_word, min(groups, (word + 1) * per_word)):
                at = op.values + ((tile * groups + group) * TILE + lane) * n * _itemsize(kind)
                mask = codes
                for slot in range(n):
                    kept[group * n + slot] = _read(kind, at + slot * _itemsize(kind))
                    kept_columns[group * n + slot] = group * m + min(simd.trailing_zeros(mask), m - 1)
                    mask &= mask - 1  # clears the lowest bit that is set
                codes >>= m
        for token in range(tokens):
            result = _gathered_dot(kept, kept_columns, op.x + 4 * token * op.columns)
            target = floats(op.out + 4 * (token * op.stride + row))
            target[0] = result + (target[0] if op.onto else 0)


@routine
def _gathered_dot(kept: Array, columns: Array, x: int) -> float:
    result = np.float32(0)
    for i in range(len(kept)):
        result += kept[i] * floats(x)[columns[i]]
    return result


@helper
def _dense(kind: int, op: Product, tokens: int) -> None:
    size = _itemsize(kind)
    in_vectors = op.columns - op.columns % 32
    for row in range(op.first, op.last):
        weights = op.values + row * op.columns * size
        for token in range(tokens):
            inputs = op.x + 4 * token * op.columns
            low = high = splat(0)
            for i in range(0, in_vectors, 32):
                simd.prefetch(weights + i * size + AHEAD)
                low = fma(_load(kind, weights + i * size), load(inputs + 4 * i), low)
                high = fma(_load(kind, weights + (i + 16) * size), load(inputs + 4 * i + 64), high)
            result = simd.total(add(low, high))
            for i in range(in_vectors, op.columns):
                result += _read(kind, weights + i * size) * floats(inputs)[i]
            target = floats(op.out + 4 * (token * op.stride + row))
            target[0] = result + target[0] if op.onto else result


@helper
def _by_pattern(kind: int, op: Product, tokens: int) -> None:
    if op.m == 0:
        _dense(kind, op, tokens)
    else:
        _two_of_four(kind, op, tokens)


@routine
def product(raw: Array, tokens: int) -> None:
    op = Product(*to_fixed_tuple(raw[1:], FIELDS))
    if op.m != 0 and not (op.n == 2 and op.m == 4):
        _any_pattern(op.kind, op, tokens)
    elif op.kind == BF16:
        _by_pattern(BF16, op, tokens)
    elif op.kind == FP16:
        _by_pattern(FP16, op, tokens)
    else:
        _by_pattern(FP32, op, tokens)
