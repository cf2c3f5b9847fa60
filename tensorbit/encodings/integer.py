"""Integers of 4 or 8 bits, times a scale for each span of a row and a factor for each column."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import PACKABLE, narrow
from tensorbit.encodings.base import Encoded, Layout
from tensorbit.encodings.dense import NOT_FINITE, is_finite
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.nm import Sparse
from tensorbit.number_formats import BY_BITS
from tensorbit.pattern import SPAN, TILE, Array, Operand, Pattern, ceil_div

TWO_OF_FOUR = Pattern(2, 4)
ONE = 0x3F80  # in bf16
CHUNK = 1 << 22  # values expanded at once


def _has_positions(entry: Entry) -> bool:
    """Other patterns store their zeros: at 4 bits a mask would save little, and its products would be slower."""
    return entry.pattern is not None and entry.pattern.within_two_of_four


def _tiled(matrix: np.ndarray, spans: int) -> np.ndarray:
    """[rows, values] as [tiles, spans, steps, TILE, 4]."""
    return matrix.reshape(len(matrix) // TILE, TILE, spans, -1, 4).transpose(0, 2, 3, 1, 4)


class Integer(Encoded):
    name = "integer"

    @staticmethod
    def suits(entry: Entry) -> bool:
        return entry.dtype in PACKABLE and entry.count > 0 and len(entry.shape) >= 2

    @staticmethod
    def parse(plain: Entry, fields: dict[str, Any]) -> Entry | None:
        match fields:
            case {"bits": bits, "transposed": bool(flipped)} if type(bits) is int and bits in BY_BITS:
                entry = (
                    Sparse.parse(plain, fields) if {"n", "m"} & fields.keys() else replace(plain, transposed=flipped)
                )
                return replace(entry, number_format=BY_BITS[bits]) if entry and Integer.suits(entry) else None
        return None

    @staticmethod
    def fields(entry: Entry) -> dict[str, Any]:
        return {"bits": entry.bits, "transposed": entry.transposed, **(Sparse.fields(entry) if entry.pattern else {})}

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        assert entry.bits is not None
        tiles, spans, sparse = ceil_div(entry.matrix[0], TILE), ceil_div(entry.matrix[1], SPAN), _has_positions(entry)
        return {
            "values": Layout("i1", (tiles, spans, entry.bits * (1 if sparse else 2), TILE, 4)),
            **({"positions": Layout("u1", (tiles, spans, 2, TILE, 4))} if sparse else {}),
            "scales": Layout("<i2", (tiles, spans, TILE)),
            "factors": Layout("<i2", (spans * SPAN,)),
        }

    @classmethod
    def of(
        cls, entry: Entry, levels: np.ndarray, scales: np.ndarray, factors: np.ndarray, mask: np.ndarray | None = None
    ) -> Self:
        """From int8 [rows, columns], and the bits of bf16 [rows, spans] and [columns].

        A pruned matrix needs its `mask`, which is True where a weight is kept.
        """
        (rows, columns), spans = levels.shape, scales.shape[1]
        levels, blobs = np.pad(levels, ((0, -rows % TILE), (0, -columns % SPAN))), {}
        if _has_positions(entry):
            assert mask is not None
            # A sparser pattern, and the padding, are filled up to two places in each four.
            kept = kernels.choose_mask(np.pad(mask, ((0, -rows % TILE), (0, -columns % SPAN))), TWO_OF_FOUR)
            places = np.broadcast_to(np.arange(spans * SPAN).astype(np.uint8) & 3, kept.shape)[kept]
            levels, places = levels[kept].reshape(len(kept), -1), _tiled(places.reshape(len(kept), -1), spans)
            blobs["positions"] = sum(places[:, :, step::4] << 2 * step for step in range(4))
        values = _tiled(levels, spans)
        values = values[:, :, ::2] << 4 | values[:, :, 1::2] & 15 if entry.bits == 4 else values
        scales = np.pad(scales, ((0, -rows % TILE), (0, 0))).reshape(-1, TILE, spans).transpose(0, 2, 1)
        blobs = {"values": values, **blobs, "scales": scales, "factors": np.pad(factors, (0, -columns % SPAN))}
        return cls(entry, {key: np.ascontiguousarray(blob) for key, blob in blobs.items()})

    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What `of` takes."""
        (rows, columns), scales, factors = self.entry.matrix, self.blobs["scales"], self.blobs["factors"]
        ones = {"scales": np.full_like(scales, ONE), "factors": np.full_like(factors, ONE)}
        levels = replace(self, blobs=self.blobs | ones).exact(0, rows).astype(np.int8)
        return levels, scales.transpose(0, 2, 1).reshape(-1, scales.shape[1])[:rows], factors[:columns]

    def mask(self) -> np.ndarray | None:
        pattern, rows = self.entry.pattern, self.entry.matrix[0]
        if pattern is None:
            return None
        if pattern != TWO_OF_FOUR:  # its positions are not stored, or are filled up
            return kernels.choose_mask(self.exact(0, rows), pattern)
        filled = {key: np.full_like(self.blobs[key], ONE) for key in ("scales", "factors")}
        filled["values"] = np.full_like(self.blobs["values"], -1)
        return replace(self, blobs=self.blobs | filled).exact(0, rows) != 0

    def operand(self, first: int = 0, last: int | None = None) -> Operand:
        """From the start of `first`'s tile up to the row `last`."""
        assert self.entry.bits is not None
        tiles = slice(first // TILE, None if last is None else ceil_div(last, TILE))
        values, scales, factors = self.blobs["values"][tiles], self.blobs["scales"][tiles], self.blobs["factors"]
        pattern, positions = (
            (TWO_OF_FOUR, self.blobs["positions"][tiles]) if _has_positions(self.entry) else (None, None)
        )
        return Operand(
            self.entry.matrix[1], self.entry.dtype, values, pattern, positions, self.entry.bits, scales, factors
        )

    def exact(self, first: int, last: int) -> Array:
        """Rows of the matrix in fp32, which holds each product of integer, scale and factor exactly."""
        return kernels.expand(self.operand(first, last), first % TILE, last - first)

    def _narrowed(self, first: int, last: int) -> Array:
        step = ceil_div(CHUNK, self.entry.matrix[1])
        starts = range(first, last, step) or [first]
        parts = [narrow(self.exact(at, min(at + step, last)), self.entry.dtype) for at in starts]
        return kernels.concatenate(parts)

    def decode(self) -> Array:
        return self.entry.from_matrix(self._narrowed(0, self.entry.matrix[0]))

    def rows(self, start: int, stop: int) -> Array:
        rows = self.entry.matrix_rows(start, stop)
        return self.entry.from_matrix(self._narrowed(*rows)) if rows else self.decode()[start:stop]

    def fault(self) -> str | None:
        entry, (rows, columns) = self.entry, self.entry.matrix
        if not all(is_finite(self.blobs[key], "bf16") for key in ("scales", "factors")):
            return NOT_FINITE
        broken, step = f"breaks its {entry.pattern} pattern. Prune it again.", ceil_div(CHUNK, columns)
        if (places := self.blobs.get("positions")) is not None:
            fields = (places & 3 << shift for shift in range(0, 8, 2))
            if not all((field[..., ::2] < field[..., 1::2]).all() for field in fields):
                return broken
        for first in range(0, rows, step):
            crowded, infinite = kernels.check(self.exact(first, min(first + step, rows)), entry.pattern, "fp32")
            if crowded or infinite:
                return broken if crowded else NOT_FINITE
        return None

    def product(self, first: int, last: int, threads: int) -> Callable[[Array], Array]:
        tiles, skipped = self.operand(first, last), first % TILE  # the first tile may begin with another expert
        multiply = partial(kernels.multiply_integers, matrix=tiles, rows=last - first + skipped, threads=threads)
        return lambda inputs: multiply(inputs)[:, skipped:].contiguous()
