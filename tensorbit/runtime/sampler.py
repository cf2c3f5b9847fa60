"""Choose the next token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from tensorbit.errors import TensorbitError


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise TensorbitError("Use a temperature and a top-k of 0 or more, and a top-p above 0 and up to 1.")

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise TensorbitError("The model's logits are not finite. Check it with `tensorbit verify`.")
        if self.temperature < 1e-6:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(self.temperature))
        if 0 < self.top_k < len(weights):
            weights[weights < np.partition(weights, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = np.cumsum(ranked, dtype=np.float64)
            weights[weights < ranked[np.searchsorted(mass, self.top_p * mass[-1])]] = 0
        # A run of 256 first, then a token in it: a running sum over the whole vocabulary is slow.
        run = 256 * _draw(np.add.reduceat(weights, np.arange(0, len(weights), 256)), random)
        return run + _draw(weights[run : run + 256], random)


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    mass = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(mass, random.random() * mass[-1], side="right"))
