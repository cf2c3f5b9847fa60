"""The kept values of an N:M matrix, in their source's type, and their positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import itemsize
from tensorbit.encodings.base import Encoded, Layout, Product
from tensorbit.encodings.dense import NOT_FINITE, is_finite
from tensorbit.encodings.entry import Entry
from tensorbit.pattern import MAX_M, TILE, Array, Operand, Packed, Pattern


def positions_valid(positions: np.ndarray, pattern: Pattern, groups: int) -> bool:
    """Every group names exactly N different places, in rising order."""
    (n, m), words = pattern, positions.view(np.uint32)
    per_word = 32 // m
    for i in range(min(per_word, groups)):
        codes = words[:, : -(-(groups - i) // per_word)] >> (i * m) & (1 << m) - 1
        if not ((codes & 3) < (codes >> 2) if (n, m) == (2, 4) else np.bitwise_count(codes) == n).all():
            return False
    return True


class Sparse(Encoded):
    name = "nm"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        match fields:
            case {"n": n, "m": m, "transposed": bool(flipped)} if type(n) is type(m) is int and 0 < n < m <= MAX_M:
                entry = replace(plain, pattern=Pattern(n, m), transposed=flipped)
                return entry if entry.packable else None
        return None

    @staticmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        assert entry.pattern is not None
        return {"n": entry.pattern.n, "m": entry.pattern.m, "transposed": entry.transposed}

    @staticmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        assert entry.pattern is not None
        return {
            "values": Layout(f"<i{itemsize(entry.dtype)}", entry.pattern.values_shape(*entry.matrix)),
            "positions": Layout("<i4", entry.pattern.positions_shape(*entry.matrix)),
        }

    @classmethod
    def encode(cls, entry: Entry, array: Array) -> Self:
        assert entry.pattern is not None
        return cls.of(entry, kernels.pack(entry.to_matrix(array), entry.pattern, entry.dtype))

    @classmethod
    def of(cls, entry: Entry, packed: Packed) -> Self:
        return cls(entry, {"values": packed.values, "positions": packed.positions})

    @property
    def packed(self) -> Packed:
        entry = self.entry
        assert entry.pattern is not None
        return Packed(self.blobs["values"], self.blobs["positions"], entry.matrix[0], entry.pattern, entry.dtype)

    def decode(self) -> Array:
        return self.entry.from_matrix(kernels.unpack(self.packed))

    def rows(self, start: int, stop: int) -> Array:
        if not (rows := self.entry.matrix_rows(start, stop)):
            return self.decode()[start:stop]
        return self.entry.from_matrix(kernels.unpack(self.packed.tiles(*rows))[rows[0] % TILE :])

    def mask(self) -> np.ndarray:
        packed = self.packed
        return kernels.unpack(replace(packed, values=np.ones_like(packed.values))) != 0

    def fault(self) -> str | None:
        packed = self.packed
        if not is_finite(packed.values, packed.dtype):
            return NOT_FINITE
        valid = positions_valid(packed.positions, packed.pattern, packed.values.shape[1])
        return None if valid else f"breaks its {packed.pattern} pattern. Prune it again."

    def operand(self) -> Operand:
        return self.packed.operand()

    def product(self, first: int, last: int, threads: int) -> Product:
        multiply, skipped = kernels.product(self.packed.tiles(first, last), threads), first % TILE
        # The first tile may begin with rows of another expert.
        return (lambda inputs: multiply(inputs)[:, skipped:].contiguous()) if skipped else multiply
