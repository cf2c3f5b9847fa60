"""Integers of a few bits, times a scale for each group of a row and a factor for each column."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import decode, narrow
from tensorbit.encodings.base import Layout, Product
from tensorbit.encodings.dense import NOT_FINITE, is_finite
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.quantized import QuantizedEncoding, matrix_fields, parse_matrix, parse_named
from tensorbit.number_formats import INT4, INT8, NumberFormat
from tensorbit.pattern import STEP, STRIP, TILE, Array, Operand, Packing, Pattern, ceil_div
from tensorbit.quantized import Quantized

TWO_OF_FOUR = Pattern(2, 4)
BF16_ONE = 0x3F80
KNOWN_BY_BITS = {4: INT4, 8: INT8}  # what the `integer` encoding means by its `bits`, in every release


def _packing(entry: Entry) -> Packing:
    """Only 2:4 stores positions. For other patterns they would save little, and make products slower."""
    row = entry.number_format
    assert row is not None
    sparse = entry.pattern is not None and entry.pattern.within_two_of_four
    return Packing(row.bits, row.codebook, row.group_size, sparse)


def _padded(matrix: np.ndarray, column_unit: int = STRIP) -> np.ndarray:
    """Fill a matrix up with zeros, to whole tiles and strips."""
    rows, columns = matrix.shape
    return np.pad(matrix, ((0, -rows % TILE), (0, -columns % column_unit)))


def _tiled(matrix: np.ndarray, strips: int) -> np.ndarray:
    """View [rows, stored values] as [tiles, strips, steps, TILE, STEP]."""
    return matrix.reshape(len(matrix) // TILE, TILE, strips, -1, STEP).transpose(0, 2, 3, 1, 4)


def _codes(levels: np.ndarray, row: NumberFormat, stored: np.ndarray | bool) -> np.ndarray:
    """The code of each level, as uint8. Wherever `stored` is true, the level must be one of the row's."""
    if row.even:
        codes = levels.view(np.uint8) & (2**row.bits - 1)
        unknown = (levels < row.levels[0]) | (levels > row.levels[-1])
    else:
        code_of = np.zeros(256, np.uint8)  # a negative level counts from the end
        code_of[list(row.levels)] = range(len(row.levels))
        codes = code_of[levels]
        unknown = np.array(row.codebook, np.int8)[codes] != levels
    unknown &= stored
    if unknown.any():
        raise ValueError(f"{levels[unknown][0]} is not a level of {row.name}")
    return codes


def _pack_codes(codes: np.ndarray, packing: Packing) -> np.ndarray:
    """Spread [tiles, strips, steps, TILE, STEP] over the bit planes."""
    values = np.zeros((*codes.shape[:2], packing.vectors, TILE, STEP), np.uint8)
    for plane in packing.planes:
        for step in range(packing.steps):
            vector, shift = plane.locate(step)
            field = (codes[:, :, step] >> plane.low_bit) & (2**plane.width - 1)
            values[:, :, vector] |= field << shift
    return values.view(np.int8)


def _pack_positions(kept: np.ndarray, strips: int) -> np.ndarray:
    """From a padded 2:4 mask. A byte holds the positions of four steps, lowest bits first."""
    in_group = np.tile(np.arange(4, dtype=np.uint8), kept.shape[1] // 4)
    positions = np.broadcast_to(in_group, kept.shape)[kept]
    steps = _tiled(positions.reshape(len(kept), -1), strips)
    return steps[:, :, 0::4] | steps[:, :, 1::4] << 2 | steps[:, :, 2::4] << 4 | steps[:, :, 3::4] << 6


def _unpack_positions(packed: np.ndarray) -> np.ndarray:
    """The two kept columns of each group, as [padded rows, groups, 2]."""
    steps = np.stack([(packed >> shift) & 3 for shift in (0, 2, 4, 6)], axis=3)  # [tiles, strips, 2, 4, TILE, STEP]
    return np.moveaxis(steps, 4, 1).reshape(len(packed) * TILE, -1, 2)


class Integer(QuantizedEncoding):
    """A matrix that our kernels multiply by. Under this name, the index gives only the bits: see `NamedInteger`."""

    name = "integer"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        bits = fields.get("bits")
        if type(bits) is not int or bits not in KNOWN_BY_BITS:
            return None
        return parse_matrix(plain, fields, KNOWN_BY_BITS[bits])

    @staticmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        assert entry.bits is not None
        return {"bits": entry.bits, **matrix_fields(entry)}

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        packing = _packing(entry)
        rows, columns = entry.matrix
        tiles = ceil_div(rows, TILE)
        strips = ceil_div(columns, STRIP)
        layout = {"values": Layout("i1", (tiles, strips, packing.vectors, TILE, STEP))}
        if packing.sparse:
            layout["positions"] = Layout("u1", (tiles, strips, 2, TILE, STEP))
        layout["scales"] = Layout("<i2", (tiles, strips * packing.groups, TILE))
        layout["factors"] = Layout("<i2", (strips * STRIP,))
        return layout

    @classmethod
    def of(cls, entry: Entry, quantized: Quantized, mask: np.ndarray | None = None) -> Self:
        levels = quantized.levels
        scales = narrow(quantized.scales, "bf16")
        assert entry.number_format is not None
        packing = _packing(entry)
        columns = levels.shape[1]
        strips = ceil_div(columns, STRIP)
        if scales.shape != (len(levels), ceil_div(columns, packing.group_size)):
            raise ValueError(
                f"{scales.shape} scales do not fit {levels.shape} levels in groups of {packing.group_size}"
            )
        stored = mask if mask is not None and entry.pattern == TWO_OF_FOUR else True
        codes = _padded(_codes(levels, entry.number_format, stored))
        if packing.sparse:
            assert mask is not None
            # A sparser pattern, and the padding, are filled up to two columns of each four.
            kept = kernels.choose_mask(_padded(mask), TWO_OF_FOUR)
            blobs = {
                "values": _pack_codes(_tiled(codes[kept].reshape(len(kept), -1), strips), packing),
                "positions": _pack_positions(kept, strips),
            }
        else:
            blobs = {"values": _pack_codes(_tiled(codes, strips), packing)}
        blobs["scales"] = _padded(scales, packing.groups).reshape(-1, TILE, strips * packing.groups).transpose(0, 2, 1)
        blobs["factors"] = np.pad(narrow(quantized.factors, "bf16"), (0, -columns % STRIP))
        return cls(entry, {key: np.ascontiguousarray(blob) for key, blob in blobs.items()})

    def quantized(self, first: int = 0, last: int | None = None) -> Quantized:
        assert self.entry.number_format is not None
        rows, columns = self.entry.matrix
        count = (rows if last is None else last) - first
        skipped = first % TILE
        tiles = self.operand(first, last)
        scales, factors = np.asarray(tiles.scales), np.asarray(tiles.factors)
        unscaled = tiles._replace(scales=np.full_like(scales, BF16_ONE), factors=np.full_like(factors, BF16_ONE))
        levels = kernels.expand(unscaled, skipped, count).astype(np.int8)
        by_row = scales.transpose(0, 2, 1).reshape(-1, scales.shape[1])
        own_scales = decode(by_row[skipped : skipped + count, : ceil_div(columns, tiles.group_size)], "bf16")
        return Quantized(self.entry.number_format, levels, own_scales, decode(factors[:columns], "bf16"))

    def mask(self) -> np.ndarray | None:
        rows, columns = self.entry.matrix
        if self.entry.pattern != TWO_OF_FOUR:  # its positions are not stored, or are filled up
            return super().mask()
        pairs = _unpack_positions(self.blobs["positions"])[:rows, : columns // 4]
        in_group = np.arange(4, dtype=np.uint8)
        kept = (pairs[..., :1] == in_group) | (pairs[..., 1:] == in_group)
        return kept.reshape(rows, columns)

    def operand(self, first: int = 0, last: int | None = None) -> Operand:
        """The rows from the start of `first`'s tile up to `last`."""
        packing = _packing(self.entry)
        tiles = slice(first // TILE, None if last is None else ceil_div(last, TILE))
        return Operand(
            columns=self.entry.matrix[1],
            dtype=self.entry.dtype,
            values=self.blobs["values"][tiles],
            pattern=TWO_OF_FOUR if packing.sparse else None,
            positions=self.blobs["positions"][tiles] if packing.sparse else None,
            bits=packing.bits,
            scales=self.blobs["scales"][tiles],
            factors=self.blobs["factors"],
            codebook=packing.codebook,
            group_size=packing.group_size,
        )

    def exact(self, first: int, last: int) -> Array:
        """fp32 holds each product of level, scale and factor exactly."""
        return kernels.expand(self.operand(first, last), first % TILE, last - first)

    def _positions_rise(self) -> bool:
        packed = self.blobs["positions"]
        fields = (packed & (3 << shift) for shift in (0, 2, 4, 6))
        return all((field[..., 0::2] < field[..., 1::2]).all() for field in fields)

    def fault(self) -> str | None:
        if not all(is_finite(self.blobs[key], "bf16") for key in ("scales", "factors")):
            return NOT_FINITE
        if "positions" in self.blobs and not self._positions_rise():
            return self.broken_pattern
        return super().fault()

    def product(self, first: int, last: int, threads: int) -> Product:
        tiles = self.operand(first, last)
        skipped = first % TILE  # the first tile may begin with rows of another expert

        def multiply(inputs: Array) -> Array:
            out = kernels.multiply_integers(inputs, tiles, skipped + last - first, threads)
            return out[:, skipped:].contiguous()

        return multiply


class NamedInteger(Integer):
    """The same blobs, under an index entry that names their number format."""

    name = "named-integer"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        return parse_named(plain, fields, lambda row: not row.is_decoded)

    @staticmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        return QuantizedEncoding.fields(entry)
