"""What every encoding offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tensorbit.encodings.entry import Entry
from tensorbit.pattern import Array, Operand

Product = Callable[[Array], Array]


class Layout(NamedTuple):
    """One blob, as a numpy array."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Encoded(ABC):
    """A tensor as a container stores it (docs/format.md). Its blobs are numpy arrays or torch tensors."""

    name: ClassVar[str]
    entry: Entry
    blobs: dict[str, Array]

    @staticmethod
    @abstractmethod
    def parse(plain: Entry, fields: Mapping[str, object]) -> Entry | None:
        """Complete an entry from an index's fields. None if they are malformed."""

    @staticmethod
    @abstractmethod
    def fields(entry: Entry) -> dict[str, int | str]:
        """The index's fields for an entry, as `parse` reads them."""

    @staticmethod
    @abstractmethod
    def layout(entry: Entry) -> dict[str, Layout]:
        """Each blob, in the order in which they are stored."""

    @classmethod
    def stored_bytes(cls, entry: Entry) -> int:
        """The size of the blobs, without a container's padding."""
        return sum(blob.length for blob in cls.layout(entry).values())

    @abstractmethod
    def decode(self) -> Array:
        """The values, or their bits, in the source's shape."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> Array:
        """A range of `decode` along the first dimension, at the cost of that range alone."""

    def mask(self) -> np.ndarray | None:
        """[rows, columns] of the matrix: True where a weight is kept, even if it is 0. None if it is not pruned."""
        return None

    @abstractmethod
    def fault(self) -> str | None:
        """What is wrong with the blobs, as the end of a sentence."""

    @abstractmethod
    def operand(self) -> Operand:
        """The matrix, as the compiled products take it."""

    @abstractmethod
    def product(self, first: int, last: int, threads: int) -> Product:
        """A function that multiplies fp32 [tokens, columns] by some rows of the matrix, without expanding them."""

    def to(self, device: Any) -> Self:
        """A copy whose blobs are torch tensors on a device."""
        import torch

        return replace(self, blobs={key: torch.as_tensor(blob, device=device) for key, blob in self.blobs.items()})
