"""Progress as whole lines, which stay readable in logs and when jobs share a terminal."""

import io
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tensorbit.errors import say

T = TypeVar("T")
FIRST_LINE = 5.0  # seconds
MANY = 100  # steps
PAUSES = 30.0, 300.0  # the shortest and the longest between lines


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


class Progress:
    """The first line comes early, with an estimate. After it, a long task takes a line for each third."""

    def __init__(self, label: str, total: int, done: int = 0, unit: str = "") -> None:
        """With a `unit`, each line gives the rate too."""
        self.label, self.total, self.done, self.unit, self.cold = label, total, done, unit, True
        self._start()

    def _start(self) -> None:
        self.first, self.started = self.done, time.monotonic()
        self.next_line = self.started + FIRST_LINE

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self.cold and count * MANY <= self.total:  # the first step loads and compiles, so it says little of the rest
            self._start()
        self.cold = False
        now = time.monotonic()
        if now >= self.next_line and self.first < self.done < self.total:
            left = (now - self.started) * (self.total - self.done) / (self.done - self.first)
            rate = f"{(self.done - self.first) / (now - self.started):,.0f} {self.unit}/s, " if self.unit else ""
            say(f"{self.label}: {self.done / self.total:.0%}, {rate}{duration(left)} left")
            self.next_line = now + min(max((now - self.started + left) / 3, PAUSES[0]), PAUSES[1])


def track(items: Sequence[T], label: str) -> Iterator[T]:
    progress = Progress(label, len(items))
    for item in items:
        yield item
        progress.advance()


def tolerate_any_locale() -> None:
    """Let stdout escape the characters that its encoding lacks, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Text for a terminal: control characters are shown, not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)
