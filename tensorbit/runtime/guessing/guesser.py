"""Decide which guesses are worth checking, from how likely they are and from what a longer step costs."""

from collections.abc import Sequence
from itertools import accumulate

from tensorbit.runtime.engine import Engine, RewindingEngine
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.guessing.draft import Drafting
from tensorbit.runtime.guessing.estimates import LEARNING_RATE, Guess, StepTimes
from tensorbit.runtime.guessing.lookup import Lookup

MOST_GUESSES = 7  # for a generation in one step
LEAST_CHANCE = 0.1  # of a guess that is checked, even where that seems to cost nothing
SURE_CHANCE = 0.7  # of a lookup's first guess, from which the draft is not asked
TYPICAL_GUESSES = 3  # of a draft, for a generation in one step
STEPS_TO_FORGET = 512  # the times, so that one which put guessing off is measured again


class Guesser:
    """For the generations of one scheduler."""

    def __init__(self, engine: RewindingEngine) -> None:
        self.engine = engine
        self.draft: Engine | None = None
        self._times = StepTimes()
        self._draft_times = StepTimes()
        self._steps = 0
        # Running means over the steps, with the time of guessing.
        self._step_seconds = 0.0
        self._step_tokens = 1.0
        self._lookups: dict[Generation, Lookup] = {}
        self._draftings: dict[Generation, Drafting] = {}
        self._latest_drafting: Drafting | None = None  # of a generation that has finished

    def guess(self, generations: Sequence[Generation]) -> None:
        """Give the generations, which are past their prompts, the guesses for their next step."""
        count = len(generations)
        if not self._times.knows(count):
            return
        token_seconds = self._token_seconds(count)
        least_drafted_chance = max(LEAST_CHANCE, self._drafted_guess_seconds(count) / token_seconds)
        offers = [
            (guess, generation)
            for generation in generations
            for guess in self._guesses(generation, least_drafted_chance)
            if guess.chance >= LEAST_CHANCE
        ]
        offers.sort(key=lambda offer: -offer[0].chance)  # which keeps each generation's in order
        del offers[self.engine.batch - count :]
        taken = self._best_count([guess.chance for guess, _ in offers], count, token_seconds)
        for guess, generation in offers[:taken]:
            generation.guesses.append(guess.token)

    def _token_seconds(self, generations: int) -> float:
        """Return the time that a token takes now, which is what a kept guess saves."""
        plain = self._times.seconds(generations) / generations
        lately = self._step_seconds / self._step_tokens
        return min(plain, lately)

    def _drafted_guess_seconds(self, generations: int) -> float:
        """Return the time that the draft takes to make a guess, and the model to check it among all the others."""
        checking = self._times.marginal_seconds(generations * (1 + TYPICAL_GUESSES))
        return self._draft_times.seconds(1) + checking

    def _best_count(self, chances: list[float], generations: int, token_seconds: float) -> int:
        """Return how many of the likeliest guesses to check, so that they save most beyond the step's cost."""
        gains = []
        for taken, expected_tokens in enumerate(accumulate(chances, initial=0.0)):
            saved = expected_tokens * token_seconds
            gains.append(saved - self._times.seconds(generations + taken))
        return gains.index(max(gains))

    def _guesses(self, generation: Generation, least_drafted_chance: float) -> list[Guess]:
        length = len(generation.tokens)
        most = min(MOST_GUESSES, self.engine.most_guesses(length), generation.capacity - 1 - length)
        if most < 1:
            return []
        if generation not in self._lookups:
            self._lookups[generation] = Lookup(generation.prompt)
        found = self._lookups[generation].guesses(generation.tokens, most)
        if self.draft is None or (found and found[0].chance >= SURE_CHANCE):
            return found
        if generation not in self._draftings:
            self._draftings[generation] = Drafting(
                self.draft, self._draft_times, generation, self.engine.vocabulary, self._latest_drafting
            )
        return self._draftings[generation].guesses(generation.tokens, most, least_drafted_chance) or found

    def record(self, fed: int, checking_seconds: float, gained: int, seconds: float) -> None:
        """A step without prompts took `fed` tokens. With its guessing it took `seconds`, and gave `gained` tokens."""
        self._steps += 1
        if self._steps % STEPS_TO_FORGET == 0:
            self._times.clear()
            self._draft_times.clear()
        self._times.add(fed, checking_seconds)
        rate = max(LEARNING_RATE, 1 / self._steps)
        self._step_seconds += rate * (seconds - self._step_seconds)
        self._step_tokens += rate * (gained - self._step_tokens)

    def release(self, generation: Generation) -> None:
        self._lookups.pop(generation, None)
        self._latest_drafting = self._draftings.pop(generation, self._latest_drafting)
