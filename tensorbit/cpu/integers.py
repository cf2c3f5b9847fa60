"""Round inputs to 8 bits, and multiply them by a matrix of integers. Every operand is an address."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import carray, types
from numba.np.unsafe.ndarray import to_fixed_tuple

from tensorbit.cpu import simd
from tensorbit.cpu.dots import GROUP, POSITION_BYTES, RECORD, SCALE_BYTES, VECTOR_BYTES, round_strip, tile_product
from tensorbit.cpu.jit import callback, helper, routine
from tensorbit.cpu.products import write_tile
from tensorbit.cpu.simd import floats, load
from tensorbit.pattern import STRIP, TILE, Array, Packing, ceil_div

CACHED_ROWS = 128  # that stay in the cache while all the tokens pass, each writing a run of outputs
ALIGNMENT = 64


class Rounding(NamedTuple):
    """The op that rounds some tokens' columns of `x` into records."""

    first_token: int
    last_token: int
    first: int  # column, at the start of a strip
    last: int
    columns: int
    x: int
    factors: int
    records: int


class Product(NamedTuple):
    """The op that multiplies records by some rows of a matrix."""

    first: int  # row
    last: int
    function: int  # the address of its `compiled_product`
    values: int
    positions: int  # 0 if dense
    scales: int
    strips: int
    records: int
    out: int
    stride: int  # of `out`, in floats
    onto: int  # add to what `out` holds


ROUNDING_FIELDS = len(Rounding._fields)
PRODUCT_FIELDS = len(Product._fields)


def empty_records(tokens: int, columns: int) -> np.ndarray:
    size = ceil_div(tokens, GROUP) * ceil_div(columns, STRIP) * RECORD
    unaligned = np.zeros(size + ALIGNMENT, np.uint8)
    return unaligned[-unaligned.ctypes.data % ALIGNMENT :]


@routine
def round_inputs(raw: Array, tokens: int, scratch: int) -> None:
    op = Rounding(*to_fixed_tuple(raw[1:], ROUNDING_FIELDS))
    strips = (op.columns + STRIP - 1) // STRIP
    for token in range(op.first_token, min(op.last_token, tokens)):
        for column in range(op.first, op.last, STRIP):
            source = op.x + 4 * (token * op.columns + column)
            if column + STRIP > op.columns:  # the last strip is filled up with zeros
                for i in range(STRIP):
                    floats(scratch)[i] = floats(source)[i] if column + i < op.columns else 0
                source = scratch
            record = op.records + (token // GROUP * strips + column // STRIP) * RECORD
            round_strip(source, op.factors + 2 * column, record, token % GROUP)


@cache
def compiled_product(packing: Packing) -> Any:
    """Compile the product of one packing, or load it. A model thus waits only for those that it uses."""
    one_token = tile_product(packing, 1)
    many_tokens = tile_product(packing, GROUP)
    value_bytes = packing.vectors * VECTOR_BYTES
    scale_bytes = packing.spans * SCALE_BYTES

    def multiply(fields: int, tokens: int, scratch: int) -> None:
        op = Product(*to_fixed_tuple(carray(simd.int64s(fields), PRODUCT_FIELDS), PRODUCT_FIELDS))
        for first_row in range(op.first, op.last, CACHED_ROWS):
            for first_token in range(0, tokens, GROUP):
                records = op.records + first_token // GROUP * op.strips * RECORD
                count = min(GROUP, tokens - first_token)
                for row in range(first_row, min(first_row + CACHED_ROWS, op.last), TILE):
                    strips_before = row // TILE * op.strips
                    tile = (
                        op.values + strips_before * value_bytes,
                        op.positions + strips_before * POSITION_BYTES,
                        op.scales + strips_before * scale_bytes,
                    )
                    if count == 1:
                        one_token(tile, records, op.strips, scratch)
                    else:
                        many_tokens(tile, records, op.strips, scratch)
                    for token in range(count):
                        target = op.out + 4 * ((first_token + token) * op.stride + row)
                        write_tile(target, load(scratch + 4 * TILE * token), op.last - row, op.onto)

    return callback(multiply, (simd.address, types.int64, simd.address), variant=packing)


@helper
def product(raw: Array, tokens: int, scratch: int) -> None:
    fields = raw[1:]
    op = Product(*to_fixed_tuple(fields, PRODUCT_FIELDS))
    simd.call(op.function, np.int64(fields.ctypes.data), tokens, scratch)
