"""One request: its tokens, cache, sampler and statistics."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorbit.errors import TensorbitError
from tensorbit.runtime.engine import Cache, Engine, Feed
from tensorbit.runtime.sampler import Sampling, require_finite
from tensorbit.runtime.text import Text

GREEDY = Sampling(0.0)


@dataclass
class Statistics:
    """`stopped` is "length", "end", "stop" or "context"."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which an earlier generation had computed
    prompt_seconds: float = 0.0
    tokens: int = 0
    steps: int = 0  # passes after the prompt's
    step_seconds: float = 0.0
    stopped: str = "length"

    @property
    def tokens_per_second(self) -> float:
        return self.steps / self.step_seconds if self.steps else 0.0


class Chance(NamedTuple):
    """A token's log-probability, before penalties and temperature, and those of the likeliest tokens."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Piece(NamedTuple):
    """What one step adds. Either part may be empty."""

    text: str
    chance: Chance | None


def _logprobs(logits: np.ndarray) -> np.ndarray:
    require_finite(largest := logits.max())
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum())


def _chance(logprobs: np.ndarray, token: int, count: int) -> Chance:
    top = np.argpartition(logprobs, -min(count, len(logprobs)))[-count:].tolist() if count else []
    ranked = sorted(top, key=lambda other: (-logprobs[other], other))
    return Chance(token, float(logprobs[token]), [(other, float(logprobs[other])) for other in ranked])


@dataclass(eq=False)
class Generation:
    prompt: Sequence[int]
    count: int  # the most tokens to write
    context: int
    sampling: Sampling = GREEDY
    seed: int | None = None
    ends: Collection[int] = ()
    text: Text | None = None
    top: int | None = None  # how many other tokens each Chance lists; None makes no Chance
    scored: int | None = None  # the first of the prompt's tokens that goes into `scores`, from 1
    scores: list[Chance] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # not yet taken
    cache: Cache | None = None
    error: TensorbitError | None = None

    def __post_init__(self) -> None:
        self.tokens, self.statistics = list(self.prompt), Statistics(len(self.prompt))
        self.room = max(0, min(self.count, self.context - len(self.prompt)))
        self.capacity = len(self.prompt) + self.room
        self.first_wanted = (self.scored or len(self.prompt)) - 1  # the first position whose logits are needed
        self.done, self._random = self.first_wanted >= self.capacity - 1, np.random.default_rng(self.seed)

    @property
    def reading(self) -> bool:
        """Whether it is still at its prompt."""
        return len(self.tokens) == len(self.prompt)

    def feed(self, most: int) -> Feed:
        assert self.cache
        held = len(self.cache.tokens)
        tokens = self.tokens[held : min(held + most, self.capacity - 1)]  # nothing follows the very last
        return Feed(self.cache, tokens, max(0, held + len(tokens) - max(held, self.first_wanted)))

    def accept(self, logits: np.ndarray) -> None:
        """What the engine gave for the latest feed."""
        assert self.cache
        for position, row in enumerate(logits, len(self.cache.tokens) - len(logits) + 1):
            if position < len(self.prompt):
                self.scores.append(_chance(_logprobs(row), self.prompt[position], self.top or 0))
                self.done = position == self.capacity - 1
            else:
                self._write(row)

    def _write(self, logits: np.ndarray) -> None:
        logprobs = None if self.top is None else _logprobs(logits)
        token = self.sampling.choose(self.sampling.penalise(logits, self.tokens, len(self.prompt)), self._random)
        if token in self.ends:
            return self._finish("end")
        self.tokens.append(token)
        self.statistics.tokens += 1
        chance = None if logprobs is None else _chance(logprobs, token, self.top or 0)
        self.pieces.append(Piece(self.text.add(token) if self.text else "", chance))
        if self.text and self.text.stopped:
            self._finish("stop")
        elif len(self.tokens) == self.capacity:
            self._finish("context" if self.room < self.count else "length")

    def _finish(self, reason: str) -> None:
        self.statistics.stopped, self.done = reason, True
        if self.text and self.text.rest():
            self.pieces.append(Piece(self.text.rest(), None))

    def take(self) -> list[Piece]:
        taken, self.pieces = self.pieces, []
        return taken


def advance(engine: Engine, generations: Sequence[Generation]) -> None:
    """One step of each, as far as the engine's batch goes. One that fails is done, and holds its error."""
    began, room, feeds = time.perf_counter(), engine.batch, {}
    for generation in generations:
        if room:
            feeds[generation] = generation.feed(room)
            room -= len(feeds[generation].tokens)
    reading = [generation.reading for generation in feeds]
    for generation, logits in zip(feeds, engine.step(list(feeds.values())), strict=True):
        try:
            generation.accept(logits)
        except TensorbitError as error:
            generation.error, generation.done = error, True
    seconds = time.perf_counter() - began
    for generation, was_reading in zip(feeds, reading, strict=True):
        if was_reading:
            generation.statistics.prompt_seconds += seconds
        else:
            generation.statistics.steps += 1
            generation.statistics.step_seconds += seconds
