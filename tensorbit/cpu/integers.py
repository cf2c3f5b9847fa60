"""Round inputs to 8 bits, and multiply them by a matrix of integers. Every operand is an address."""

from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tensorbit.cpu.dots import GROUP, RECORD, round_span, tile_product
from tensorbit.cpu.jit import routine
from tensorbit.cpu.products import emit
from tensorbit.cpu.simd import floats, load
from tensorbit.pattern import SPAN, TILE, Array, ceil_div

ROWS = 128  # that stay in the cache while all the tokens pass, each writing a run of outputs


class Rounding(NamedTuple):
    first_token: int
    last_token: int
    first: int  # column, at the start of a span
    last: int
    columns: int
    x: int
    factors: int
    records: int


class Product(NamedTuple):
    first: int  # row
    last: int
    bits: int
    values: int
    positions: int  # 0 if dense
    scales: int
    spans: int
    records: int
    out: int
    stride: int  # of `out`, in floats
    onto: int  # add to what `out` holds


ROUNDING_FIELDS, PRODUCT_FIELDS = len(Rounding._fields), len(Product._fields)


def empty_records(tokens: int, columns: int) -> np.ndarray:
    room = np.zeros(ceil_div(tokens, GROUP) * ceil_div(columns, SPAN) * RECORD + 64, np.uint8)
    return room[-room.ctypes.data % 64 :]


@routine
def round_inputs(raw: Array, tokens: int, scratch: int) -> None:
    op = Rounding(*to_fixed_tuple(raw[1:], ROUNDING_FIELDS))
    spans = (op.columns + SPAN - 1) // SPAN
    for token in range(op.first_token, min(op.last_token, tokens)):
        for column in range(op.first, op.last, SPAN):
            source = op.x + 4 * (token * op.columns + column)
            if column + SPAN > op.columns:
                for i in range(SPAN):
                    floats(scratch)[i] = floats(source)[i] if column + i < op.columns else 0
                source = scratch
            record = op.records + (token // GROUP * spans + column // SPAN) * RECORD
            round_span(source, op.factors + 2 * column, record, token % GROUP)


def _product(bits: int, sparse: bool) -> Any:
    one, group = tile_product(bits, sparse, 1), tile_product(bits, sparse, GROUP)
    size = bits * (4 if sparse else 8)  # bytes of values in one span of one row

    @routine
    def product(op: Product, tokens: int, scratch: int) -> None:
        for first in range(op.first, op.last, ROWS):
            for start in range(0, tokens, GROUP):
                records, count = op.records + start // GROUP * op.spans * RECORD, min(GROUP, tokens - start)
                for row in range(first, min(first + ROWS, op.last), TILE):
                    before = row * op.spans
                    tile = op.values + before * size, op.positions + before * 8, op.scales + before * 2
                    if count == 1:
                        one(tile, records, op.spans, scratch)
                    else:
                        group(tile, records, op.spans, scratch)
                    for token in range(count):
                        at = op.out + 4 * ((start + token) * op.stride + row)
                        emit(at, load(scratch + 64 * token), op.last - row, op.onto)

    return product


_sparse_4, _dense_4, _sparse_8, _dense_8 = (_product(bits, sparse) for bits in (4, 8) for sparse in (True, False))


@routine
def product(raw: Array, tokens: int, scratch: int) -> None:
    op = Product(*to_fixed_tuple(raw[1:], PRODUCT_FIELDS))
    if op.bits == 4 and op.positions:
        _sparse_4(op, tokens, scratch)
    elif op.bits == 4:
        _dense_4(op, tokens, scratch)
    elif op.positions:
        _sparse_8(op, tokens, scratch)
    else:
        _dense_8(op, tokens, scratch)
