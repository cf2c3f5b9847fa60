"""Decide which guesses are worth checking, from how likely they are and from what a longer step costs."""

from collections.abc import Sequence
from itertools import accumulate

from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.guessing.draft import Drafting
from tensorbit.runtime.guessing.estimates import LEARNING_RATE, Guess, StepTimes
from tensorbit.runtime.guessing.lookup import Lookup

MOST_GUESSES = 7  # for a generation in one step
LEAST_CHANCE = 0.1  # of a guess that is checked, even where that seems to cost nothing
SURE_CHANCE = 0.7  # of a lookup's first guess, from which the draft is not asked
TYPICAL_GUESSES = 3
STEPS_TO_FORGET = 512  # the times, so that one which put guessing off is measured again


class Guesser:
    """For the generations of one scheduler."""

    def __init__(self, engine: Engine) -> None:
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
        plain_seconds = self._times.seconds(count)
        token_seconds = min(plain_seconds / count, self._step_seconds / self._step_tokens)  # what a kept guess saves
        checking_seconds = max(0.0, self._times.seconds(count + TYPICAL_GUESSES) - plain_seconds) / TYPICAL_GUESSES
        least_drafted_chance = (self._draft_times.seconds(1) + checking_seconds) / token_seconds
        offers = [
            (guess, generation)
            for generation in generations
            for guess in self._guesses(generation, max(LEAST_CHANCE, least_drafted_chance))
            if guess.chance >= LEAST_CHANCE
        ]
        offers.sort(key=lambda offer: -offer[0].chance)  # which keeps each generation's in order
        del offers[self.engine.batch - count :]
        kept = accumulate((guess.chance for guess, _ in offers), initial=0.0)
        gains = [tokens * token_seconds - self._times.seconds(count + taken) for taken, tokens in enumerate(kept)]
        for guess, generation in offers[: gains.index(max(gains))]:
            generation.guesses.append(guess.token)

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
