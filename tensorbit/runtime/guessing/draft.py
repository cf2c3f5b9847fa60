"""Guess with a draft: a smaller model that has the same tokenizer."""

import time

import numpy as np

from tensorbit.models.vocabulary import shared_prefix
from tensorbit.runtime.engine import Engine, KVCache, SequenceInput
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.guessing.estimates import LEARNING_RATE, Guess, HitRates, StepTimes

# How often the draft's likeliest token is right at first, by the fifth in which its probability lies.
PRIORS = (0.25, 0.4, 0.55, 0.7, 0.92)
TYPICAL_HIT_RATE = 0.6
RECOVERY = 0.01  # how far an unused draft's hit rate goes back to the typical one in a step, so that it is tried again


class Drafting:
    """The draft's part in one generation. `earlier` is that of a finished one, whose prefix it may copy."""

    def __init__(
        self, engine: Engine, times: StepTimes, generation: Generation, vocabulary: int, earlier: "Drafting | None"
    ) -> None:
        self.engine = engine
        self.times = times
        self.client = generation.client
        self._vocabulary = vocabulary  # of the larger model, which may have fewer padding rows
        self._capacity = min(generation.capacity, engine.context)
        self._donor = earlier.cache if earlier and earlier.client == self.client else None
        self.cache: KVCache | None = None  # until it is first worth using
        self._rates = HitRates(PRIORS)
        self._hit_rate = TYPICAL_HIT_RATE  # of all its guesses
        self._confirmed = 0  # the tokens that were the generation's own when it last guessed
        self._unchecked: list[tuple[int, int]] = []  # each of those guesses, and its kind

    def guesses(self, tokens: list[int], most: int, least_chance: float) -> list[Guess]:
        """It stops where the next guess is expected to have less than `least_chance`."""
        self._learn(tokens)
        most = min(most, self._capacity - len(tokens))
        if most < 1 or max(tokens[self._confirmed :]) >= self.engine.vocabulary:
            return []
        if self._hit_rate < least_chance:
            self._hit_rate += RECOVERY * (TYPICAL_HIT_RATE - self._hit_rate)
            return []
        unread = self._catch_up(tokens)
        guesses: list[Guess] = []
        chance = 1.0
        while len(guesses) < most and chance * self._hit_rate >= least_chance:
            token, kind = self._likeliest(unread)
            chance *= self._rates[kind]
            guesses.append(Guess(token, chance))
            self._unchecked.append((token, kind))
            unread = [token]
        return guesses

    def _learn(self, tokens: list[int]) -> None:
        for (guess, kind), token in zip(self._unchecked, tokens[self._confirmed :], strict=False):
            self._rates.add(kind, guess == token)
            self._hit_rate += LEARNING_RATE / 2 * ((guess == token) - self._hit_rate)
            if guess != token:
                break
        self._unchecked = []

    def _catch_up(self, tokens: list[int]) -> list[int]:
        """Forget wrong guesses, and read all but a last batch of the generation's tokens. Return that batch."""
        if self.cache is None:
            shared = len(shared_prefix([tokens[:-1], self._donor.tokens])) if self._donor else 0
            self.cache = self.engine.cache(self._capacity, self._donor, shared)
            self._donor = None
        held = self.cache.tokens
        right = shared_prefix([held[self._confirmed :], tokens[self._confirmed : -1]])
        del held[self._confirmed + len(right) :]
        self._confirmed = len(tokens)
        unread = tokens[len(held) :]
        while len(unread) > self.engine.batch:
            self.engine.step([SequenceInput(self.cache, unread[: self.engine.batch], 0)])
            unread = unread[self.engine.batch :]
        return unread

    def _likeliest(self, unread: list[int]) -> tuple[int, int]:
        """Return the token that follows, and the kind of that guess."""
        began = time.perf_counter()
        (rows,) = self.engine.step([SequenceInput(self.cache, unread)])
        logits = rows[0, : self._vocabulary]
        token = int(logits.argmax())
        probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
        self.times.add(1, time.perf_counter() - began)  # one guess, however many tokens it had to read
        return token, min(int(probability * len(PRIORS)), len(PRIORS) - 1)
