"""What the encodings of integers share: each stores a `Quantized` matrix, and gives it back."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from tensorbit import kernels
from tensorbit.dtypes import PACKABLE, narrow
from tensorbit.encodings.base import Encoded
from tensorbit.encodings.dense import NOT_FINITE
from tensorbit.encodings.entry import Entry
from tensorbit.encodings.nm import Sparse
from tensorbit.errors import TensorbitError
from tensorbit.number_formats import FORMATS, NumberFormat
from tensorbit.pattern import Array, ceil_div
from tensorbit.quantized import Quantized

CHUNK = 1 << 20  # values expanded at once


class QuantizedEncoding(Encoded):
    """Its index entry names the number format."""

    @staticmethod
    def suits(entry: Entry) -> bool:
        return entry.dtype in PACKABLE and entry.count > 0 and len(entry.shape) >= 2

    @staticmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        assert entry.number_format is not None
        return {"format": entry.number_format.name, **matrix_fields(entry)}

    @classmethod
    @abstractmethod
    def of(cls, entry: Entry, quantized: Quantized, mask: np.ndarray | None = None) -> Self:
        """A pruned matrix needs its `mask`, which is True where a weight is kept."""

    @abstractmethod
    def quantized(self, first: int = 0, last: int | None = None) -> Quantized:
        """Some rows of the matrix."""

    @abstractmethod
    def exact(self, first: int, last: int) -> Array:
        """The weights of some rows, in fp32."""

    def chunks(self, first: int, last: int) -> list[tuple[int, int]]:
        """Cut a range of rows into some that are small enough to expand."""
        rows = ceil_div(CHUNK, self.entry.matrix[1])
        return [(start, min(start + rows, last)) for start in range(first, last, rows)]

    def narrowed(self, first: int, last: int) -> Array:
        """Rows of the matrix in the source's type."""
        chunks = self.chunks(first, last) or [(first, last)]  # no rows still have a shape
        return kernels.concatenate([narrow(self.exact(*chunk), self.entry.dtype) for chunk in chunks])

    def decode(self) -> Array:
        return self.entry.from_matrix(self.narrowed(0, self.entry.matrix[0]))

    def rows(self, start: int, stop: int) -> Array:
        rows = self.entry.matrix_rows(start, stop)
        if rows is None:
            return self.decode()[start:stop]
        return self.entry.from_matrix(self.narrowed(*rows))

    def mask(self) -> np.ndarray | None:
        """Where no positions are stored, the zeros tell."""
        pattern = self.entry.pattern
        return kernels.choose_mask(self.exact(0, self.entry.matrix[0]), pattern) if pattern else None

    def fault(self) -> str | None:
        for chunk in self.chunks(0, self.entry.matrix[0]):
            crowded, infinite = kernels.check(self.exact(*chunk), self.entry.pattern, "fp32")
            if infinite:
                return NOT_FINITE
            if crowded:
                return self.broken_pattern
        return None

    @property
    def broken_pattern(self) -> str:
        return f"breaks its {self.entry.pattern} pattern. Prune it again."


def matrix_fields(entry: Entry) -> dict[str, int | str]:
    return Sparse.fields(entry) if entry.pattern else {"transposed": entry.transposed}


def parse_matrix(plain: Entry, fields: Mapping[str, object], row: NumberFormat) -> Entry | None:
    transposed = fields.get("transposed")
    if not isinstance(transposed, bool):
        return None
    is_pruned = "n" in fields or "m" in fields
    entry = Sparse.parse(plain, fields) if is_pruned else replace(plain, transposed=transposed)
    if entry is None or not QuantizedEncoding.suits(entry) or entry.matrix[1] % row.scales.column_multiple:
        return None
    return replace(entry, number_format=row)


def parse_named(plain: Entry, fields: Mapping[str, object], holds: Callable[[NumberFormat], bool]) -> Entry | None:
    name = fields.get("format")
    if not isinstance(name, str):
        return None
    if name not in FORMATS:
        raise TensorbitError(f"This model has weights in the number format {name!r}. Upgrade Tensorbit.")
    return parse_matrix(plain, fields, FORMATS[name]) if holds(FORMATS[name]) else None
