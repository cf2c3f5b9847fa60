"""The one loop of generation, with continuous batching: generations join and leave between its steps."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

from tensorbit.runtime.engine import Engine, SequenceInput
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.guessing.guesser import Guesser
from tensorbit.runtime.prefix_cache import PrefixCache


class Scheduler:
    """Any thread may `submit`, and one at a time may `step`.

    At most `parallel` generations run at once, and `kept_caches` finished ones may lend their prefixes.
    All their KV caches together take at most `cache_bytes`.
    """

    def __init__(
        self,
        engine: Engine,
        parallel: int = sys.maxsize,
        kept_caches: int = 1,
        cache_bytes: float = math.inf,
        guesser: Guesser | None = None,
    ) -> None:
        self.engine = engine
        self.parallel = parallel
        self.cache_bytes = cache_bytes
        self.guesser = guesser
        self.prefix_cache = PrefixCache(engine, kept_caches)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self.changed = threading.Condition()  # guards those two

    def submit(self, generations: Sequence[Generation]) -> None:
        with self.changed:
            self.waiting.extend(generations)
            self.changed.notify()

    def cache_size(self, capacity: int) -> int:
        """Return the bytes that a generation of `capacity` tokens takes, with any draft's."""
        draft = self.guesser.draft if self.guesser else None
        return self.engine.cache_size(capacity) + (draft.cache_size(capacity) if draft else 0)

    def needed_bytes(self, generation: Generation) -> int:
        return self.cache_size(generation.capacity)

    def runnable(self, generations: Sequence[Generation]) -> int:
        """Return how many of the first generations can run at once."""
        totals = accumulate(map(self.needed_bytes, generations[: self.parallel]))
        return len([total for total in totals if total <= self.cache_bytes])

    def step(self) -> list[Generation]:
        """Take every running generation a step further. Return them, and all that have left since the last step."""
        left = self._retire()
        for generation in self._admit():
            self._allocate(generation)
        self._advance([one for one in self.running if not (one.is_over or one.is_paused)])
        return [*left, *self._retire(), *self.running]

    def _retire(self) -> list[Generation]:
        with self.changed:
            over = [generation for generation in (*self.waiting, *self.running) if generation.is_over]
            if over:
                leaving = set(over)  # another thread may abort one more at any time
                self.waiting = deque(generation for generation in self.waiting if generation not in leaving)
                self.running = [generation for generation in self.running if generation not in leaving]
        for generation in over:
            self.prefix_cache.release(generation)
            if self.guesser:
                self.guesser.release(generation)
        return over

    def _admit(self) -> list[Generation]:
        with self.changed:
            admitted = [self.waiting.popleft() for _ in range(self._admissible())]
            self.running += admitted
        return admitted

    def _admissible(self) -> int:
        if self.engine.in_lockstep:
            return 0 if self.running else self.runnable(list(self.waiting))
        # One prompt is prefilled at a time, so that the next can copy whatever start they share.
        if not self.waiting or any(generation.prefilling for generation in self.running):
            return 0
        return self.runnable([*self.running, self.waiting[0]]) - len(self.running)

    def _allocate(self, generation: Generation) -> None:
        try:
            if self.engine.in_lockstep:  # which computes a shared prefix once by itself
                generation.cache = self.engine.cache(generation.capacity)
            else:
                started = [other for other in self.running if other.cache]
                free_bytes = self.cache_bytes - sum(map(self.needed_bytes, self.running))
                self.prefix_cache.allocate(generation, started, free_bytes)
        except Exception as error:  # such as too little memory, which need not end the others
            generation.fail(error)

    def _advance(self, generations: list[Generation]) -> None:
        began = time.perf_counter()
        prefilling = {generation for generation in generations if generation.prefilling}
        has_room_for_guesses = not prefilling and 0 < len(generations) < self.engine.batch
        if self.guesser and has_room_for_guesses:
            fed = self._feed_with_guesses(generations, self.guesser)
        else:
            fed = self._feed(generations)
        seconds = time.perf_counter() - began
        for generation in fed:
            if generation in prefilling:
                generation.statistics.prompt_seconds += seconds
            else:
                generation.statistics.steps += 1
                generation.statistics.step_seconds += seconds

    def _feed(self, generations: list[Generation]) -> dict[Generation, SequenceInput]:
        """Put the generations' next tokens through the engine, and return what each was fed."""
        feeds = self._share_batch(generations)
        if not self.engine.joins_sequences:
            for generation, feed in feeds.items():
                self._compute({generation: feed})
        elif feeds:
            self._compute(feeds)
        return feeds

    def _feed_with_guesses(self, generations: list[Generation], guesser: Guesser) -> dict[Generation, SequenceInput]:
        """Feed the generations with guesses, and tell the guesser what those cost and gained."""
        began = time.perf_counter()
        lengths_before = sum(len(generation.tokens) for generation in generations)
        try:
            guesser.guess(generations)
        except Exception as error:  # such as too little memory for the draft's cache
            for generation in generations:
                generation.fail(error)
            return {}
        guessed = time.perf_counter()
        feeds = self._feed(generations)
        ended = time.perf_counter()
        fed = sum(len(feed.tokens) for feed in feeds.values())
        gained = sum(len(generation.tokens) for generation in generations) - lengths_before
        guesser.record(fed, ended - guessed, max(1, gained), ended - began)
        return feeds

    def _share_batch(self, generations: list[Generation]) -> dict[Generation, SequenceInput]:
        """Give each generation in turn its part of the engine's batch, until that is full."""
        budget = self.engine.batch
        feeds: dict[Generation, SequenceInput] = {}
        for generation in generations:
            if budget:
                feeds[generation] = generation.feed(budget)
                budget -= len(feeds[generation].tokens)
        return feeds

    def _compute(self, feeds: dict[Generation, SequenceInput]) -> None:
        """Whatever goes wrong is left with the generations that it concerns, so that the others go on."""
        try:
            all_logits = self.engine.step(list(feeds.values()))
        except Exception as error:
            for generation in feeds:
                generation.fail(error)
            return
        for generation, logits in zip(feeds, all_logits, strict=True):
            try:
                generation.accept(logits)
            except Exception as error:
                generation.fail(error)


def complete_all(
    scheduler: Scheduler, generations: Sequence[Generation], after_step: Callable[[], object] | None = None
) -> None:
    """Run generations to their ends, and raise the first error of any."""
    scheduler.submit(generations)
    while scheduler.waiting or scheduler.running:
        for generation in scheduler.step():
            if generation.error:
                raise generation.error
        if after_step:
            after_step()
