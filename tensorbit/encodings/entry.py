"""What is known about a tensor before its bytes are read."""

import math
from dataclasses import dataclass

import numpy as np

from tensorbit.dtypes import PACKABLE, itemsize
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import Array, Pattern


@dataclass(frozen=True)
class Entry:
    """A tensor as its source has it, and how it is compressed."""

    shape: tuple[int, ...]
    dtype: str  # of the source, and of what reading gives; its encoding decides what is stored
    pattern: Pattern | None = None
    transposed: bool = False  # the source ends in [inputs, outputs], so groups run down its columns
    number_format: NumberFormat | None = None  # if it is stored as integers
    ggml_type: str | None = None  # in place of that, for a quantized tensor of a GGUF file

    @property
    def bits(self) -> int | None:
        if self.ggml_type:
            return int(next(filter(str.isdigit, self.ggml_type)))  # as in IQ3_XXS
        return self.number_format.bits if self.number_format else None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.count * itemsize(self.dtype)

    @property
    def matrix(self) -> tuple[int, int]:
        """The tensor's shape as [outputs, inputs], in which groups run along the rows."""
        if self.transposed:
            return math.prod(self.shape[:-2]) * self.shape[-1], self.shape[-2]
        if not self.shape:
            return 1, 1
        return math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def packable(self) -> bool:
        """Whether it has a pattern that the `nm` encoding can store."""
        if self.pattern is None or self.dtype not in PACKABLE or not self.count:
            return False
        return len(self.shape) >= 2 and self.matrix[1] % self.pattern.m == 0

    def to_matrix(self, array: np.ndarray) -> np.ndarray:
        if self.transposed:
            array = array.swapaxes(-1, -2)
        return np.ascontiguousarray(array).reshape(self.matrix)

    def from_matrix(self, matrix: Array) -> Array:
        """Give the source's shape back to the matrix, or to the rows that `matrix_rows` names."""
        if not self.transposed:
            rows_each = max(1, math.prod(self.shape[1:-1]))
            return matrix.reshape(len(matrix) // rows_each, *self.shape[1:])
        if len(self.shape) > 2:
            matrix = matrix.reshape(-1, *self.shape[1:-2], self.shape[-1], self.shape[-2])
        return matrix.swapaxes(-1, -2)

    def matrix_rows(self, start: int, stop: int) -> tuple[int, int] | None:
        """The matrix's rows that hold a range of the first dimension. None if every row has a part of it."""
        if self.transposed and len(self.shape) == 2:
            return None
        rows_each = self.matrix[0] // self.shape[0]
        return start * rows_each, min(stop, self.shape[0]) * rows_each
