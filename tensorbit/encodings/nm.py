"""The kept values of an N:M matrix, in their source's type, and their positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from tensorbit import kernels
from tensorbit.devices import simulating
from tensorbit.dtypes import itemsize
from tensorbit.encodings.base import Encoded, Layout, Product
from tensorbit.encodings.dense import NOT_FINITE, Dense, is_finite
from tensorbit.encodings.entry import Entry
from tensorbit.pattern import MAX_M, TILE, Array, Operand, Packed, Pattern, ceil_div


def positions_valid(positions: np.ndarray, pattern: Pattern, groups: int) -> bool:
    """Whether every group names exactly N different columns, in rising order."""
    words = positions.view(np.uint32)
    per_word = 32 // pattern.m
    for slot in range(min(per_word, groups)):
        words_in_use = ceil_div(groups - slot, per_word)
        codes = (words[:, :words_in_use] >> (slot * pattern.m)) & (2**pattern.m - 1)
        valid = (codes & 3) < (codes >> 2) if pattern == (2, 4) else np.bitwise_count(codes) == pattern.n
        if not valid.all():
            return False
    return True


def runs_expanded(entry: Entry) -> bool:
    """Whether the CPU's runtime keeps a tensor in memory as a dense matrix, since its pattern is slow to decode."""
    from tensorbit.cpu.float_tiles import is_worth_decoding

    return entry.pattern is not None and not entry.bits and not is_worth_decoding(entry.pattern)


class Sparse(Encoded):
    name = "nm"

    @staticmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        n, m, transposed = (fields.get(key) for key in ("n", "m", "transposed"))
        if type(n) is not int or type(m) is not int or not isinstance(transposed, bool) or not 0 < n < m <= MAX_M:
            return None
        entry = replace(plain, pattern=Pattern(n, m), transposed=transposed)
        return entry if entry.packable else None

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
        rows = self.entry.matrix_rows(start, stop)
        if rows is None:
            return self.decode()[start:stop]
        first, last = rows
        whole_tiles = kernels.unpack(self.packed.tiles(first, last))
        return self.entry.from_matrix(whole_tiles[first % TILE :])

    def mask(self) -> np.ndarray:
        """Scatter a 1 to each stored position."""
        ones = np.ones(self.blobs["values"].shape, np.int16)
        return kernels.unpack(replace(self.packed, values=ones)) == 1

    def fault(self) -> str | None:
        packed = self.packed
        if not is_finite(packed.values, packed.dtype):
            return NOT_FINITE
        valid = positions_valid(packed.positions, packed.pattern, packed.values.shape[1])
        return None if valid else f"breaks its {packed.pattern} pattern. Prune it again."

    def _as_dense(self, first: int, last: int) -> Dense:
        """Rows of the matrix, with their zeros written out."""
        values = kernels.unpack(self.packed.tiles(first, last))[first % TILE :]
        return Dense(Entry(tuple(values.shape), self.entry.dtype), {"values": values})

    def operand(self) -> Operand:
        if runs_expanded(self.entry):
            return self._as_dense(0, self.entry.matrix[0]).operand()
        return self.packed.operand()

    def product(self, first: int, last: int, threads: int) -> Product:
        on_gpu = getattr(self.blobs["values"], "is_cuda", False) or simulating()
        if not on_gpu and runs_expanded(self.entry):
            return self._as_dense(first, last).product(0, last - first, threads)
        multiply = kernels.product(self.packed.tiles(first, last), threads)
        skipped = first % TILE  # the first tile may begin with rows of another expert
        if not skipped:
            return multiply
        return lambda inputs: multiply(inputs)[:, skipped:].contiguous()
