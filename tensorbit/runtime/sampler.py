"""Choose the next token from logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from tensorbit.errors import TensorbitError

CHUNK = 256  # tokens; a chunk is drawn first and then a token in it, since a running sum over all tokens is slow


def require_number(name: str, value: Any, expected: str, allowed: Callable[[Any], bool]) -> None:
    if not (isinstance(value, Real) and value < math.inf and allowed(value)):
        raise TensorbitError(f"{name} is {value!r}. It must be {expected}.")


def require_count(name: str, value: object, least: int = 0) -> None:
    def allowed(number: float) -> bool:
        return isinstance(number, Integral) and int(number) >= least

    require_number(name, value, f"a whole number of {least} or more", allowed)


def require_finite(largest: float) -> None:
    if not np.isfinite(largest):
        raise TensorbitError("The model's logits are not finite. Check it with `tensorbit verify`.")


@dataclass(frozen=True)
class Sampling:
    """The settings that turn logits into a token."""

    temperature: float  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # as in transformers: on the prompt's tokens too
    presence_penalty: float = 0.0  # these three as in OpenAI's API
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_p: float = 0.0  # a token needs this share of the likeliest one's probability

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, "a number of 0 or more", lambda x: x >= 0)
        require_count("top-k", self.top_k)
        require_number("top-p", self.top_p, "above 0 and up to 1", lambda x: 0 < x <= 1)
        require_number("repetition-penalty", self.repetition_penalty, "a number above 0", lambda x: x > 0)

    def penalise(self, logits: np.ndarray, tokens: Sequence[int], prompt_length: int) -> None:
        """Apply the penalties and biases in place, given the sequence's tokens so far."""
        if self.repetition_penalty != 1:
            seen = logits[list(tokens)]
            logits[list(tokens)] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if (self.presence_penalty or self.frequency_penalty) and len(tokens) > prompt_length:
            generated, counts = np.unique(tokens[prompt_length:], return_counts=True)
            logits[generated] -= self.presence_penalty + self.frequency_penalty * counts
        for token, bias in self.logit_bias.items():
            logits[token] += bias

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        require_finite(logits[best])
        if self.temperature < 1e-6:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(self.temperature))
        if 0 < self.top_k < len(weights):
            cutoff = np.partition(weights, -self.top_k)[-self.top_k]
            weights[weights < cutoff] = 0
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            mass = np.cumsum(ranked, dtype=np.float64)
            cutoff = ranked[np.searchsorted(mass, self.top_p * mass[-1])]
            weights[weights < cutoff] = 0
        if self.min_p:
            weights[weights < self.min_p] = 0
        chunk_weights = np.add.reduceat(weights, np.arange(0, len(weights), CHUNK))
        start = CHUNK * _draw(chunk_weights, random)
        return start + _draw(weights[start : start + CHUNK], random)


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    mass = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(mass, random.random() * mass[-1], side="right"))
