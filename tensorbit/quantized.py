"""A matrix of integers with its scales: what the solver gives, a container stores, and an export moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorbit.number_formats import NumberFormat


@dataclass(frozen=True)
class Quantized:
    """weights = (levels * scales - offsets) * factors. The floats are in fp32, and hold only what a file can."""

    number_format: NumberFormat
    levels: np.ndarray  # int8 [rows, columns]
    scales: np.ndarray  # [rows, groups]
    factors: np.ndarray  # [columns]
    offsets: np.ndarray | None = None  # [rows, groups]
    steps: np.ndarray | None = None  # [rows, superblocks, numbers]: of the scales, and then of any offsets

    def weights(self) -> np.ndarray:
        rows, columns = self.levels.shape
        weights = np.zeros((*self.scales.shape, self.number_format.group_size), np.float32)
        flat = weights.reshape(rows, self.scales.shape[1] * self.number_format.group_size)[:, :columns]
        flat[:] = self.levels
        weights *= self.scales[..., None]
        if self.offsets is not None:
            weights -= self.offsets[..., None]
        flat *= self.factors
        flat += 0  # which turns -0 into 0
        return np.ascontiguousarray(flat)

    def ranks(self) -> np.ndarray:
        """The place of each level among the format's, in uint8. It is the code that llama.cpp stores."""
        levels = self.number_format.levels
        if _are_consecutive(levels):
            return (self.levels - np.int8(levels[0])).view(np.uint8)
        rank_of = np.zeros(256, np.uint8)
        rank_of[list(levels)] = range(len(levels))  # a negative level counts from the end
        return rank_of.take(self.levels.view(np.uint8))

    def multiples(self) -> np.ndarray:
        """Each scale and offset as a whole number of its step, in int8 [rows, groups, numbers]."""
        assert self.steps is not None
        numbers = np.stack([self.scales] if self.offsets is None else [self.scales, self.offsets], -1)
        steps = self.steps.repeat(self.scales.shape[1] // self.steps.shape[1], 1)
        return np.rint(numbers / np.where(steps == 0, 1, steps)).astype(np.int8)

    @property
    def _names_by_rows(self) -> list[str]:
        return [name for name in ("levels", "scales", "offsets", "steps") if getattr(self, name) is not None]

    def with_rows(self, choose: Callable[[np.ndarray], np.ndarray]) -> "Quantized":
        """`choose` takes, or joins, the rows of each array that has them."""
        chosen: dict[str, Any] = {name: choose(getattr(self, name)) for name in self._names_by_rows}
        return replace(self, **chosen)

    def rows(self, some: slice) -> "Quantized":
        return self.with_rows(lambda array: array[some])

    def times_rows(self, gains: np.ndarray) -> "Quantized":
        return replace(
            self,
            scales=self.scales * gains[:, None],
            offsets=None if self.offsets is None else self.offsets * gains[:, None],
            steps=None if self.steps is None else self.steps * gains[:, None, None],
        )

    @staticmethod
    def stacked(parts: Sequence["Quantized"]) -> "Quantized":
        """The rows of matrices that have the same format and factors."""
        names = parts[0]._names_by_rows
        joined: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)


def levels_of(ranks: np.ndarray, number_format: NumberFormat) -> np.ndarray:
    """Undo `Quantized.ranks`."""
    levels = number_format.levels
    if _are_consecutive(levels):
        return ranks.view(np.int8) + np.int8(levels[0])
    return np.array(levels, np.int8).take(ranks)


def _are_consecutive(levels: tuple[int, ...]) -> bool:
    return levels[-1] - levels[0] < len(levels)
