"""Guess that a text goes on as it did the last time that it ended as it does now."""

from collections.abc import Sequence

import numpy as np

from tensorbit.runtime.guessing.estimates import Guess, HitRates

# How often such a guess is right at first, by the number of tokens that match. A longer match counts as the last.
PRIORS = (0.0, 0.1, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
LONGEST = len(PRIORS) - 1


class Lookup:
    """For one generation. It learns from every token, whether or not its guess was checked."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._tokens = np.array(prompt[:-LONGEST], np.int64)
        # For each position, how many of the tokens just before it are also the last ones of the text.
        self._matches = np.zeros(len(self._tokens), np.int64)
        self._rates = HitRates(PRIORS)
        for token in prompt[-LONGEST:]:
            self._append(token)

    def guesses(self, tokens: Sequence[int], most: int) -> list[Guess]:
        """`tokens` is the whole text so far."""
        for token in tokens[len(self._tokens) :]:
            position, length = self._best_match()
            if length:
                self._rates.add(length, self._tokens[position] == token)
            self._append(token)
        position, length = self._best_match()
        if not length:
            return []
        guesses = []
        chance = 1.0
        following = np.resize(self._tokens[position : position + most], most)  # a short loop repeats
        for index, token in enumerate(following.tolist()):
            chance *= self._rates[min(length + index, LONGEST)]
            guesses.append(Guess(token, chance))
        return guesses

    def _append(self, token: int) -> None:
        longer = np.minimum(self._matches + 1, LONGEST) * (self._tokens == token)
        self._matches = np.concatenate([[0], longer])
        self._tokens = np.append(self._tokens, token)

    def _best_match(self) -> tuple[int, int]:
        """Return the position that follows the longest match, the latest of equals, and that match's length."""
        position = len(self._matches) - 1 - int(self._matches[::-1].argmax())
        return position, int(self._matches[position])
