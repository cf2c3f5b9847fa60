"""One thread runs the model for all requests, and hands each its outputs."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorbit.progress import size
from tensorbit.runtime.generation import Generation, TokenOutput
from tensorbit.runtime.runner import Runner
from tensorbit.runtime.scheduler import Scheduler
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.metrics import Metrics


@dataclass(eq=False)
class Task:
    """A generation in the batcher, and where its outputs go."""

    generation: Generation
    deliver: Callable[[list[TokenOutput], bool], object]  # takes new outputs, and whether they are the last
    stream: bool
    queued_at: float | None = field(default_factory=time.monotonic)  # None once its first token has been timed
    counted_tokens: int = 0


class Batcher:
    def __init__(self, runner: Runner, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.metrics = metrics
        self.scheduler = Scheduler(
            runner.engine,
            limits.parallel,
            kept_caches=limits.parallel,
            cache_bytes=limits.cache_bytes,
            guesser=runner.guesser,
        )
        self._tasks: dict[Generation, Task] = {}
        threading.Thread(target=self._loop, name="batcher", daemon=True).start()

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queue all the tasks of a request, or refuse them all."""
        scheduler = self.scheduler
        generations = [task.generation for task in tasks]
        needed = max(map(scheduler.needed_bytes, generations))
        if needed > self.limits.cache_bytes:
            message = f"The KV cache would take {size(needed)}, and the limit is {size(self.limits.cache_bytes)}."
            raise APIError(413, f"{message} Shorten the prompt, or ask for fewer tokens.", code="cache_too_large")
        with scheduler.changed:
            live = [one for one in (*scheduler.running, *scheduler.waiting, *generations) if not one.aborted]
            if len(live) - scheduler.runnable(live) > self.limits.queue:
                raise self.limits.queue_full()
            self._tasks.update(zip(generations, tasks, strict=True))
            scheduler.submit(generations)

    def _loop(self) -> None:
        scheduler = self.scheduler
        while True:
            with scheduler.changed:
                scheduler.changed.wait_for(lambda: scheduler.waiting or scheduler.running)
            for generation in scheduler.step():
                self._deliver(self._tasks[generation], finished=generation not in scheduler.running)

    def _measure(self, task: Task) -> None:
        generation = task.generation
        if task.queued_at is not None and (generation.done or not generation.prefilling):
            self.metrics.first_token_seconds.observe(time.monotonic() - task.queued_at)
            self.metrics.prompt_tokens.inc(len(generation.prompt))
            task.queued_at = None
        self.metrics.generated_tokens.inc(generation.statistics.tokens - task.counted_tokens)
        task.counted_tokens = generation.statistics.tokens

    def _deliver(self, task: Task, finished: bool) -> None:
        self._measure(task)
        if finished:
            del self._tasks[task.generation]
            self.metrics.guesses.inc(task.generation.statistics.guesses)
            self.metrics.kept_guesses.inc(task.generation.statistics.kept_guesses)
        if finished or (task.stream and task.generation.pieces):
            task.deliver(task.generation.take(), finished)
