"""Progress as whole lines, which stay readable in logs and when jobs share a terminal."""

import io
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tensorbit.errors import say

T = TypeVar("T")
FIRST_LINE_SECONDS = 5.0
MIN_PAUSE_SECONDS = 30.0  # between lines
MAX_PAUSE_SECONDS = 300.0
NEARLY_DONE_SECONDS = 20.0  # a step of a run is announced already, so with less than this left it says nothing
STEP_VARIABLE = "TENSORBIT_STEP"  # in the environment, so that a job's own processes have it too
# The time left is estimated once this share of the task has been timed, or this long.
TRUSTED_SHARE = 0.1
TRUSTED_SECONDS = 600.0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Write a number of bytes in the largest unit that fits."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


@contextmanager
def as_step(number: str) -> Iterator[None]:
    """Report all progress within as that of a run's step. An empty number changes nothing."""
    os.environ[STEP_VARIABLE] = number
    try:
        yield
    finally:
        os.environ.pop(STEP_VARIABLE, None)


class Progress:
    """Reports on a task: early, again when there is an estimate, and then about once for each third."""

    def __init__(self, label: str, total: int, done: int = 0, unit: str = "") -> None:
        """With a `unit`, each line gives the rate too."""
        self.label = label
        self.total = total
        self.done = done
        self.unit = unit
        self._is_first_step = True
        self._has_spoken = False
        self._start_clock()

    def _start_clock(self) -> None:
        self._done_at_start = self.done
        self._started = time.monotonic()
        self._next_line = self._started + FIRST_LINE_SECONDS

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self._is_first_step:
            self._start_clock()  # the first step loads and compiles, so it says little of the rest
        self._is_first_step = False
        now = time.monotonic()
        if now >= self._next_line and self._done_at_start < self.done < self.total:
            self._report(now)

    def _report(self, now: float) -> None:
        elapsed = now - self._started
        timed = self.done - self._done_at_start
        left = elapsed * (self.total - self.done) / timed
        is_trusted = timed >= TRUSTED_SHARE * self.total or elapsed >= TRUSTED_SECONDS
        if not is_trusted and self._has_spoken:
            return
        self._has_spoken = True
        state = f"{self.done / self.total:.0%}"
        if self.unit:
            state += f", {timed / elapsed:,.0f} {self.unit}/s"
        if is_trusted:
            state += f", {duration(left)} left"
        step = os.environ.get(STEP_VARIABLE)
        if not step:
            say(f"{self.label}: {state}")
        elif left >= NEARLY_DONE_SECONDS:
            say(f"  step {step}: {state} ({self.label})")
        third = (elapsed + left) / 3 if is_trusted else 0
        self._next_line = now + min(max(third, MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)


def track(items: Sequence[T], label: str) -> Iterator[T]:
    """Yield the items, and report progress through them."""
    progress = Progress(label, len(items))
    for item in items:
        yield item
        progress.advance()


def tolerate_any_locale() -> None:
    """Let stdout escape the characters that its encoding lacks, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
