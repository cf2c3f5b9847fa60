"""Round inputs to 8 bits, and multiply them by a matrix of integers. Every operand is an address."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorbit.cpu import simd
from tensorbit.cpu.byte_vectors import VECTOR_BYTES
from tensorbit.cpu.dots import POSITION_BYTES, SCALE_BYTES, TOTAL_BYTES, tile_product
from tensorbit.cpu.input_records import GROUP, RECORD, round_strip
from tensorbit.cpu.jit import OpKernel, helper
from tensorbit.cpu.products import write_tile
from tensorbit.cpu.simd import aligned_zeros, floats, load
from tensorbit.pattern import STRIP, TILE, Packing, ceil_div

CACHED_ROWS = 128  # that stay in the cache while all the tokens pass, each writing a run of outputs
PASS_TOKENS = 8 * GROUP  # that share one unpacking of the weights
FEW_TOKENS = GROUP // 2  # as in a step that checks a few guesses, which should cost little more than one token
SCRATCH_FLOATS = PASS_TOKENS * TILE


class Rounding(NamedTuple):
    """The op that rounds some tokens' columns of `x` into records."""

    first_token: int
    last_token: int
    first: int  # column, at the start of a strip
    last: int
    columns: int
    x: int
    factors: int
    offset: int  # which is added to each integer
    records: int
    record_stride: int  # bytes from a strip's records to the next one's


class Product(NamedTuple):
    """The op that multiplies records by some rows of a matrix."""

    first: int  # row
    last: int
    values: int
    positions: int  # 0 if dense
    scales: int
    strips: int
    records: int
    record_stride: int
    out: int
    stride: int  # of `out`, in floats
    onto: int  # add to what `out` holds


_read_rounding = simd.reader(Rounding)
_read_product = simd.reader(Product)


def empty_records(tokens: int, columns: int) -> np.ndarray:
    """[strips, groups, RECORD], in the order in which a product reads them."""
    strips = ceil_div(columns, STRIP)
    groups = ceil_div(tokens, GROUP) | 1  # an odd stride spreads one group's records over the cache's sets
    return aligned_zeros(strips * groups * RECORD, np.uint8).reshape(strips, groups, RECORD)


@OpKernel
def round_inputs(fields: int, tokens: int, scratch: int) -> None:
    op = _read_rounding(fields)
    for token in range(op.first_token, min(op.last_token, tokens)):
        for column in range(op.first, op.last, STRIP):
            source = op.x + 4 * (token * op.columns + column)
            if column + STRIP > op.columns:  # the last strip is filled up with zeros
                for i in range(STRIP):
                    floats(scratch)[i] = floats(source)[i] if column + i < op.columns else 0
                source = scratch
            record = op.records + column // STRIP * op.record_stride + token // GROUP * RECORD
            round_strip((source, op.factors + 2 * column), record, token % GROUP, op.offset)


@helper
def _tokens_in_pass(left: int) -> int:
    """A token that would be alone in its group is left for a pass of its own, which is faster."""
    count = min(PASS_TOKENS, left)
    return count - 1 if count > 1 and count % GROUP == 1 else count


@cache
def product_kernel(packing: Packing) -> OpKernel:
    one_token = tile_product(packing, 1)
    few_tokens = tile_product(packing, FEW_TOKENS)
    many_tokens = tile_product(packing, GROUP)
    value_bytes = packing.vectors * VECTOR_BYTES
    scale_bytes = packing.groups * SCALE_BYTES

    def multiply(fields: int, tokens: int, scratch: int) -> None:
        op = _read_product(fields)
        for first_row in range(op.first, op.last, CACHED_ROWS):
            first_token = 0
            while first_token < tokens:
                records = op.records + first_token // GROUP * RECORD, op.record_stride
                count = _tokens_in_pass(tokens - first_token)
                groups = (count + GROUP - 1) // GROUP
                for row in range(first_row, min(first_row + CACHED_ROWS, op.last), TILE):
                    strips_before = row // TILE * op.strips
                    tile = (
                        op.values + strips_before * value_bytes,
                        op.positions + strips_before * POSITION_BYTES,
                        op.scales + strips_before * scale_bytes,
                    )
                    if count == 1:
                        one_token(tile, records, (1, op.strips), scratch)
                    elif count <= FEW_TOKENS:
                        few_tokens(tile, records, (1, op.strips), scratch)
                    else:
                        many_tokens(tile, records, (groups, op.strips), scratch)
                    for token in range(count):
                        target = op.out + 4 * ((first_token + token) * op.stride + row)
                        write_tile(target, load(scratch + TOTAL_BYTES * token), op.last - row, op.onto)
                first_token += count

    return OpKernel(multiply, variant=packing)
