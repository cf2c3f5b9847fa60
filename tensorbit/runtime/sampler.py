"""Choose the next token from logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from tensorbit.errors import TensorbitError


def require_number(name: str, value: Any, wanted: str, allowed: Callable[[Any], bool]) -> None:
    if not (isinstance(value, Real) and value < math.inf and allowed(value)):
        raise TensorbitError(f"{name} is {value!r}. It must be {wanted}.")


def require_count(name: str, value: Any, least: int = 0) -> None:
    require_number(
        name, value, f"a whole number of {least} or more", lambda x: isinstance(x, Integral) and int(x) >= least
    )


def require_finite(largest: float) -> None:
    if not np.isfinite(largest):
        raise TensorbitError("The model's logits are not finite. Check it with `tensorbit verify`.")


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # as in transformers: on the prompt's tokens too
    presence_penalty: float = 0.0  # these three as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, "a number of 0 or more", lambda x: x >= 0)
        require_count("top-k", self.top_k)
        require_number("top-p", self.top_p, "above 0 and up to 1", lambda x: 0 < x <= 1)
        require_number("repetition-penalty", self.repetition_penalty, "a number above 0", lambda x: x > 0)

    def penalise(self, logits: np.ndarray, tokens: Sequence[int], prompt: int) -> np.ndarray:
        """In place. The first `prompt` of `tokens` were given."""
        if self.repetition_penalty != 1:
            seen = logits[list(tokens)]
            logits[list(tokens)] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if (self.presence_penalty or self.frequency_penalty) and tokens[prompt:]:
            written, counts = np.unique(tokens[prompt:], return_counts=True)
            logits[written] -= self.presence_penalty + self.frequency_penalty * counts
        for token, bias in self.logit_bias.items():
            logits[token] += bias
        return logits

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        require_finite(logits[best])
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
