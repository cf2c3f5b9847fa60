"""The thread that runs the model. Requests join and leave its batch between steps."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tensorbit.errors import TensorbitError, say
from tensorbit.progress import size
from tensorbit.runtime.engine import Engine
from tensorbit.runtime.generation import Generation, Piece, advance
from tensorbit.runtime.prefix_cache import Shelf
from tensorbit.serve.limits import Limits
from tensorbit.serve.refusal import Refusal


@dataclass(eq=False)
class Ticket:
    generation: Generation
    deliver: Callable[[list[Piece], bool], object]  # new pieces, and whether they are the last
    streams: bool
    dropped: bool = False


class Batcher:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine, self.limits, self.shelf = engine, limits, Shelf(engine, limits.parallel)
        self.waiting, self.running, self.changed = deque[Ticket](), list[Ticket](), threading.Condition()
        threading.Thread(target=self._serve, name="batcher", daemon=True).start()

    def _size(self, ticket: Ticket) -> int:
        return self.engine.cache_size(ticket.generation.capacity)

    def submit(self, tickets: Sequence[Ticket]) -> None:
        """All of them, or none."""
        if (needed := max(map(self._size, tickets))) > self.limits.cache_bytes:
            message = f"The KV cache would take {size(needed)}, and the limit is {size(self.limits.cache_bytes)}."
            raise Refusal(413, f"{message} Shorten the prompt, or ask for fewer tokens.", code="cache_too_large")
        with self.changed:
            if self._left_waiting([*self.running, *self.waiting, *tickets]) > self.limits.queue:
                raise self.limits.busy()
            self.waiting += tickets
            self.changed.notify()

    def _left_waiting(self, tickets: Sequence[Ticket]) -> int:
        live = [ticket for ticket in tickets if not ticket.dropped]
        totals = accumulate(map(self._size, live[: self.limits.parallel]))
        return len(live) - sum(total <= self.limits.cache_bytes for total in totals)

    def _serve(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.waiting or self.running)
                self._admit()
            try:
                self._step()
            except Exception as error:  # its text might quote a prompt
                say(f"error: a step failed with {type(error).__name__}.")
                for ticket in self.running:
                    ticket.generation.error = TensorbitError(f"The model failed with {type(error).__name__}.")
                    ticket.generation.done = True
            self._deliver()

    def _admit(self) -> None:
        """One prompt is read at a time, so the next can copy whatever start they share."""
        for ticket in [ticket for ticket in self.waiting if ticket.dropped]:
            self.waiting.remove(ticket)
            ticket.deliver([], True)
        if self.waiting and not any(ticket.generation.reading for ticket in self.running):
            wanted = [*self.running, self.waiting[0]]
            if len(wanted) <= self.limits.parallel and sum(map(self._size, wanted)) <= self.limits.cache_bytes:
                self.running.append(self.waiting.popleft())

    def _step(self) -> None:
        generations = [ticket.generation for ticket in self.running if not ticket.generation.done]
        if generations and not generations[-1].cache:
            room = self.limits.cache_bytes - sum(map(self._size, self.running))
            self.shelf.start(generations[-1], [x.cache for x in generations if x.cache], room)
        if generations:
            advance(self.engine, generations)

    def _deliver(self) -> None:
        for ticket in list(self.running):
            if last := ticket.generation.done or ticket.dropped:
                self.shelf.finish(ticket.generation)
                with self.changed:
                    self.running.remove(ticket)
            if last or (ticket.streams and ticket.generation.pieces):
                ticket.deliver(ticket.generation.take(), last)
