"""One request: its tokens, cache, sampler and statistics."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from tensorbit.runtime.constraint import Constraint
from tensorbit.runtime.detokenizer import Detokenizer
from tensorbit.runtime.engine import KVCache, SequenceInput
from tensorbit.runtime.sampler import Sampling, require_finite

GREEDY = Sampling(temperature=0.0)
# At max_tokens, at an end token, at a stop string, or at the model's context limit.
FinishReason = Literal["length", "end", "stop", "context"]


@dataclass
class Statistics:
    """The counts and times of one generation."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which an earlier generation of its client had computed
    prompt_seconds: float = 0.0
    tokens: int = 0
    steps: int = 0  # passes after the prompt's
    step_seconds: float = 0.0
    guesses: int = 0  # tokens that those passes checked ahead
    kept_guesses: int = 0
    stopped: FinishReason = "length"

    @property
    def tokens_per_second(self) -> float:
        return (self.steps + self.kept_guesses) / self.step_seconds if self.steps else 0.0

    @property
    def kept_share(self) -> float | None:
        """Of the guesses, if there were any."""
        return self.kept_guesses / self.guesses if self.guesses else None


class Client(NamedTuple):
    """Whose a generation is. Nothing that it is told depends on another client's prompts."""

    key: str = ""  # which joins all the requests that give it
    request: str = ""  # without a key, each request to a server counts as a client of its own


class TokenLogprob(NamedTuple):
    """A token's log-probability, before penalties and temperature, and those of the likeliest tokens."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class TokenOutput(NamedTuple):
    """What one step adds to an answer. Either part may be empty."""

    text: str
    logprob: TokenLogprob | None
    offset: int = 0  # where the token starts in the answer's text


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    largest = logits.max()
    require_finite(largest)
    shifted = logits - largest
    return shifted - np.log(np.exp(shifted).sum())


def _token_logprob(logprobs: np.ndarray, token: int, top_count: int) -> TokenLogprob:
    likeliest = []
    if top_count:
        top_count = min(top_count, len(logprobs))
        likeliest = np.argpartition(logprobs, -top_count)[-top_count:].tolist()
        likeliest.sort(key=lambda other: (-logprobs[other], other))
    return TokenLogprob(token, float(logprobs[token]), [(other, float(logprobs[other])) for other in likeliest])


@dataclass(eq=False)
class Generation:
    """One sequence, from its prompt to its last token. A Scheduler takes it a step further."""

    prompt: Sequence[int]
    max_tokens: int
    context: int
    sampling: Sampling = GREEDY
    seed: int | None = None
    ends: Collection[int] = ()  # the tokens that end it
    text: Detokenizer | None = None
    top: int | None = None  # how many of the likeliest tokens each TokenLogprob lists; None makes no TokenLogprob
    scored: int | None = None  # the first of the prompt's tokens that goes into `scores`, from 1
    constraint: Constraint | None = None
    client: Client = field(default_factory=Client)
    scores: list[TokenLogprob] = field(default_factory=list)
    pieces: list[TokenOutput] = field(default_factory=list)  # not yet taken
    guesses: list[int] = field(default_factory=list)  # at the next tokens, which its next step checks
    cache: KVCache | None = None
    error: Exception | None = None
    aborted: bool = False  # nobody waits for it any more
    is_paused: bool = False  # its reader has not come back for more

    def __post_init__(self) -> None:
        prompt_length = len(self.prompt)
        self.tokens = list(self.prompt)
        self.statistics = Statistics(prompt_tokens=prompt_length)
        self.capacity = prompt_length + max(0, min(self.max_tokens, self.context - prompt_length))
        self.first_logits = (self.scored or prompt_length) - 1  # the first position whose logits are needed
        self.done = self.first_logits >= self.capacity - 1
        self._random = np.random.default_rng(self.seed)

    @property
    def prefilling(self) -> bool:
        """Whether it is still at its prompt."""
        return len(self.tokens) == len(self.prompt)

    @property
    def is_over(self) -> bool:
        return self.done or self.aborted

    def feed(self, budget: int) -> SequenceInput:
        """Return the next tokens for the engine, `budget` of them at most, and then any guesses."""
        assert self.cache
        start = len(self.cache.tokens)
        tokens = self.tokens[start : min(start + budget, self.capacity - 1)]  # nothing follows the very last
        tokens += self.guesses
        logits_to_keep = start + len(tokens) - max(start, self.first_logits)
        return SequenceInput(self.cache, tokens, max(0, logits_to_keep))

    def accept(self, logits: np.ndarray) -> None:
        """Take the logits that the engine gave for the latest feed."""
        assert self.cache
        if self.guesses:
            self._check_guesses(logits)
            return
        first_predicted = len(self.cache.tokens) - len(logits) + 1
        for position, row in enumerate(logits, first_predicted):
            if position < len(self.prompt):
                self.scores.append(_token_logprob(_log_softmax(row), self.prompt[position], self.top or 0))
                self.done = position == self.capacity - 1
            else:
                self._sample(row)

    def _check_guesses(self, logits: np.ndarray) -> None:
        """Choose a token from each row of logits, up to the first that differs from its guess. Drop the rest."""
        assert self.cache
        guesses = self.guesses
        self.guesses = []
        kept = 0
        self._sample(logits[0])
        while kept < len(guesses) and not self.done and self.tokens[-1] == guesses[kept]:
            kept += 1
            self._sample(logits[kept])
        del self.cache.tokens[len(self.cache.tokens) - len(guesses) + kept :]
        self.statistics.guesses += len(guesses)
        self.statistics.kept_guesses += kept

    def _sample(self, logits: np.ndarray) -> None:
        logprobs = None if self.top is None else _log_softmax(logits)
        self.sampling.penalise(logits, self.tokens, len(self.prompt))
        draw = partial(self.sampling.choose, random=self._random)
        token = self.constraint.choose(logits, draw) if self.constraint else draw(logits)
        logprob = None if logprobs is None else _token_logprob(logprobs, token, self.top or 0)
        if token in self.ends:
            self._finish("end", logprob)
            return
        self.tokens.append(token)
        self.statistics.tokens += 1
        if self.text:
            self.pieces.append(TokenOutput(self.text.add(token), logprob, self.text.offset))
        else:
            self.pieces.append(TokenOutput("", logprob))
        if self.constraint:
            self.constraint.accept(token)
        if self.constraint and self.constraint.is_complete:
            self._finish("end")
        elif self.text and self.text.stopped:
            self._finish("stop")
        elif len(self.tokens) == self.capacity:
            self._finish("context" if self.statistics.tokens < self.max_tokens else "length")

    def _finish(self, reason: FinishReason, end_token: TokenLogprob | None = None) -> None:
        self.statistics.stopped = reason
        self.done = True
        if self.text:
            rest = self.text.finish()
            if rest or end_token:
                self.pieces.append(TokenOutput(rest, end_token, self.text.length))
            if self.text.stopped:
                self.statistics.stopped = "stop"

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True

    def take(self) -> list[TokenOutput]:
        """Return the outputs since the last call."""
        outputs = self.pieces
        self.pieces = []
        return outputs
