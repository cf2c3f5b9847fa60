"""What generation needs of whatever runs the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Cache(Protocol):
    """One sequence's keys and values."""

    tokens: list[int]  # that it holds
    size: int  # bytes, when it is full

    def lends(self, count: int) -> int:
        """Of its first `count` tokens, how many a new cache can start from."""


class Feed(NamedTuple):
    cache: Any
    tokens: list[int]
    wanted: int = 1  # the last tokens, whose logits are returned


class Engine(Protocol):
    """It takes one call at a time."""

    context: int
    vocabulary: int
    batch: int  # the most tokens in a step

    def cache_size(self, capacity: int) -> int: ...

    def cache(self, capacity: int, donor: Any = None, count: int = 0) -> Cache:
        """Room for `capacity` tokens. The first `count` are copied from `donor`."""

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Append tokens to different caches. Returns [wanted, vocabulary] for each, valid until the next step."""


def replay(engine: Engine, prompt: list[int], following: list[int]) -> np.ndarray:
    """The logits after `prompt` and after each of `following`, computed as a generation does."""
    cache = engine.cache(len(prompt) + len(following))
    chunks = [prompt[start : start + engine.batch] for start in range(0, len(prompt), engine.batch)]
    rows = [engine.step([Feed(cache, part)])[0][0].copy() for part in (*chunks, *([token] for token in following))]
    return np.stack(rows[len(chunks) - 1 :])
