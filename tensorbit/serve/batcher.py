"""Continuous batching: one thread runs the model, and requests join and leave its batch between steps."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tensorbit.progress import size
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation, TokenOutput, advance
from tensorbit.runtime.prefix_cache import PrefixCache
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.metrics import Metrics


@dataclass(eq=False)
class Task:
    """A generation in the batcher, and where its outputs go."""

    generation: Generation
    deliver: Callable[[list[TokenOutput], bool], object]  # takes new outputs, and whether they are the last
    stream: bool
    aborted: bool = False  # its client has gone
    queued_at: float | None = field(default_factory=time.monotonic)  # None once its first token has been timed
    counted_tokens: int = 0


class Batcher:
    def __init__(self, engine: Engine, limits: Limits, metrics: Metrics) -> None:
        self.engine = engine
        self.limits = limits
        self.metrics = metrics
        self.prefix_cache = PrefixCache(engine, max_entries=limits.parallel)
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []
        self.changed = threading.Condition()
        threading.Thread(target=self._loop, name="batcher", daemon=True).start()

    def _cache_bytes(self, task: Task) -> int:
        return self.engine.cache_size(task.generation.capacity)

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queue all the tasks of a request, or refuse them all."""
        needed = max(map(self._cache_bytes, tasks))
        if needed > self.limits.cache_bytes:
            message = f"The KV cache would take {size(needed)}, and the limit is {size(self.limits.cache_bytes)}."
            raise APIError(413, f"{message} Shorten the prompt, or ask for fewer tokens.", code="cache_too_large")
        with self.changed:
            live = [task for task in (*self.running, *self.waiting, *tasks) if not task.aborted]
            if len(live) - self._runnable(live) > self.limits.queue:
                raise self.limits.queue_full()
            self.waiting.extend(tasks)
            self.changed.notify()

    def _runnable(self, tasks: Sequence[Task]) -> int:
        """Return how many of the first tasks can run at once."""
        totals = accumulate(map(self._cache_bytes, tasks[: self.limits.parallel]))
        return len([total for total in totals if total <= self.limits.cache_bytes])

    def _loop(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.waiting or self.running)
                self._admit()
            self._step()
            self._deliver()

    def _admit(self) -> None:
        for task in list(self.waiting):
            if task.aborted:
                self.waiting.remove(task)
                task.deliver([], True)
        # One prompt is prefilled at a time, so that the next can copy whatever start they share.
        if not self.waiting or any(task.generation.prefilling for task in self.running):
            return
        batch = [*self.running, self.waiting[0]]
        if self._runnable(batch) == len(batch):
            self.running.append(self.waiting.popleft())

    def _step(self) -> None:
        generations = [task.generation for task in self.running if not task.generation.done]
        if not generations:
            return
        newest = generations[-1]
        if not newest.cache:
            started = [generation for generation in generations if generation.cache]
            free_bytes = self.limits.cache_bytes - sum(map(self._cache_bytes, self.running))
            try:
                self.prefix_cache.allocate(newest, started, free_bytes)
            except Exception as error:  # such as too little memory, which need not end the others
                newest.fail(error)
                return
        advance(self.engine, generations)

    def _measure(self, task: Task) -> None:
        generation = task.generation
        if task.queued_at is not None and (generation.done or not generation.prefilling):
            self.metrics.first_token_seconds.observe(time.monotonic() - task.queued_at)
            self.metrics.prompt_tokens.inc(len(generation.prompt))
            task.queued_at = None
        self.metrics.generated_tokens.inc(generation.statistics.tokens - task.counted_tokens)
        task.counted_tokens = generation.statistics.tokens

    def _deliver(self) -> None:
        for task in list(self.running):
            self._measure(task)
            finished = task.generation.done or task.aborted
            if finished:
                self.prefix_cache.release(task.generation)
                with self.changed:
                    self.running.remove(task)
            if finished or (task.stream and task.generation.pieces):
                task.deliver(task.generation.take(), finished)
