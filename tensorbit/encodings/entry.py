"""What is known about a tensor before its bytes are read."""

import math
from dataclasses import dataclass

import numpy as np

from tensorbit.dtypes import PACKABLE, itemsize
from tensorbit.pattern import Array, Pattern


@dataclass(frozen=True)
class Entry:
    """A tensor as its source has it, and how it is compressed."""

    shape: tuple[int, ...]
    dtype: str  # of the source, and of what reading gives; its encoding decides what is stored
    pattern: Pattern | None = None
    transposed: bool = False  # the source is [inputs, outputs], so groups run down its columns
    bits: int | None = None  # of each value, if it is stored as integers

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def dense_bytes(self) -> int:
        return self.count * itemsize(self.dtype)

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape with groups along the rows."""
        if self.transposed:
            return self.shape[1], self.shape[0]
        return math.prod(self.shape[:-1]), self.shape[-1] if self.shape else 1

    @property
    def packable(self) -> bool:
        if self.pattern is None or self.dtype not in PACKABLE or not self.count:
            return False
        rank = len(self.shape)
        return (rank == 2 if self.transposed else rank >= 2) and self.matrix[1] % self.pattern.m == 0

    def to_matrix(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.T if self.transposed else array).reshape(self.matrix)

    def from_matrix(self, matrix: Array) -> Array:
        return (matrix.T if self.transposed else matrix).reshape(self.shape)
