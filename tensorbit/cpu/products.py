"""out[token, first:last] = inputs[token] @ weights[first:last].T, from stored floats. Every operand is an address."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorbit.cpu import simd
from tensorbit.cpu.float_tiles import dense_block, sparse_tile
from tensorbit.cpu.jit import OpKernel, helper
from tensorbit.cpu.processor import processor
from tensorbit.cpu.simd import Vector, add, floats, load
from tensorbit.dtypes import itemsize
from tensorbit.pattern import TILE, Pattern

SPARSE_TOKENS = 4  # that share one decoding of a tile
CACHED_ROWS = 32  # of a dense matrix, which stay in the cache while all the tokens pass


class Product(NamedTuple):
    """The op that multiplies `x` by some rows of a matrix of floats."""

    first: int  # row
    last: int
    values: int
    positions: int  # 0 if dense
    columns: int
    x: int
    out: int
    stride: int  # of `out`, in floats
    onto: int  # add to what `out` holds


_read_product = simd.reader(Product)


@helper
def write_tile(at: int, sums: Vector, rows: int, onto: int) -> None:
    """Write a tile's sums, or add them `onto` what is there. `rows` are left in the matrix."""
    if rows >= TILE:
        simd.store(at, add(sums, load(at)) if onto else sums)
    else:
        for row in range(rows):
            floats(at)[row] = simd.lane(sums, row) + (floats(at)[row] if onto else np.float32(0))


@cache
def product_kernel(dtype: str, pattern: Pattern | None) -> OpKernel:
    return _dense_kernel(dtype) if pattern is None else _sparse_kernel(dtype, pattern)


def _sparse_kernel(dtype: str, pattern: Pattern) -> OpKernel:
    one_token = sparse_tile(dtype, pattern, 1)
    many_tokens = sparse_tile(dtype, pattern, SPARSE_TOKENS)
    group_columns = pattern.m
    group_bytes = pattern.n * itemsize(dtype)  # of one row
    groups_per_word = 32 // pattern.m

    def multiply(fields: int, tokens: int, scratch: int) -> None:
        op = _read_product(fields)
        groups = op.columns // group_columns
        words = (groups + groups_per_word - 1) // groups_per_word
        for row in range(op.first, op.last, TILE):
            tile = op.values + row * groups * group_bytes, op.positions + row * words * 4
            for first_token in range(0, tokens, SPARSE_TOKENS):
                count = min(SPARSE_TOKENS, tokens - first_token)
                batch = op.x + 4 * first_token * op.columns, count
                if count == 1:
                    one_token(tile, batch, groups, scratch)
                else:
                    many_tokens(tile, batch, groups, scratch)
                for token in range(count):
                    target = op.out + 4 * ((first_token + token) * op.stride + row)
                    write_tile(target, load(scratch + 4 * TILE * token), op.last - row, op.onto)

    return OpKernel(multiply, variant=(dtype, pattern))


def _dense_kernel(dtype: str) -> OpKernel:
    block_rows, block_tokens = (4, 6) if processor().avx512 else (2, 3)  # as many sums as there are registers for
    one_token = dense_block(dtype, block_rows, 1)
    many_tokens = dense_block(dtype, block_rows, block_tokens)
    value_bytes = itemsize(dtype)

    def multiply(fields: int, tokens: int, scratch: int) -> None:
        op = _read_product(fields)
        for first_row in range(op.first, op.last, CACHED_ROWS):
            for first_token in range(0, tokens, block_tokens):
                count = min(block_tokens, tokens - first_token)
                batch = op.x + 4 * first_token * op.columns, count
                for row in range(first_row, min(first_row + CACHED_ROWS, op.last), block_rows):
                    rows = min(block_rows, op.last - row)
                    block = op.values + row * op.columns * value_bytes, rows
                    if count == 1:
                        one_token(block, batch, op.columns, scratch)
                    else:
                        many_tokens(block, batch, op.columns, scratch)
                    for token in range(count):
                        target = op.out + 4 * ((first_token + token) * op.stride + row)
                        write_tile(target, load(scratch + 4 * block_rows * token), rows, op.onto)

    return OpKernel(multiply, variant=dtype)
