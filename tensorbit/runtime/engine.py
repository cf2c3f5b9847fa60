"""What generation needs of whatever runs the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class KVCache(Protocol):
    """One sequence's keys and values."""

    tokens: list[int]  # that it holds
    size: int  # bytes, when it is full

    def reusable_prefix(self, count: int) -> int:
        """Return how many of its first `count` tokens a new cache can start from."""


class SequenceInput(NamedTuple):
    """One sequence's share of a step."""

    cache: Any  # the engine's own kind of KVCache
    tokens: list[int]
    logits_to_keep: int = 1  # how many of the last tokens get logits


class Engine(Protocol):
    """A model's forward pass. It takes one call at a time."""

    context: int  # the most tokens in a sequence
    vocabulary: int  # the number of logits for a token
    batch: int  # the most tokens in a step
    joins_sequences: bool  # whether the sequences of a step go through the model together
    in_lockstep: bool  # whether they must start together, and then stay equally long

    def cache_size(self, capacity: int) -> int:
        """Return the bytes that a cache for `capacity` tokens takes."""

    def cache(self, capacity: int, donor: Any = None, count: int = 0) -> KVCache:
        """Make a cache for `capacity` tokens. The first `count` are copied from `donor`."""

    def step(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
        """Append tokens to different caches. Each gets [logits_to_keep, vocabulary], valid until the next step.

        An engine in lockstep may take only the first of a feed's tokens, and then gives it no logits.
        """


class RewindingEngine(Engine, Protocol):
    """An engine that can take tokens back, and whose logits are exactly those that a token at a time would give."""

    def most_guesses(self, length: int) -> int:
        """Return how many tokens a step may feed after the first `length`, and then cut from its cache's `tokens`."""


def replay(engine: Engine, prompt: list[int], following: list[int]) -> np.ndarray:
    """Return the logits after `prompt` and after each of `following`, computed as a generation does."""
    cache = engine.cache(len(prompt) + len(following))

    def last_logits(tokens: list[int]) -> np.ndarray:
        (logits,) = engine.step([SequenceInput(cache, tokens)])
        return logits[0].copy()

    for start in range(0, len(prompt), engine.batch):
        after_prompt = last_logits(prompt[start : start + engine.batch])
    return np.stack([after_prompt, *(last_logits([token]) for token in following)])
