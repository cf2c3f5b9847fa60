"""A run's steps and its memory. The Snakefile reads this, so it imports no torch."""

from dataclasses import dataclass

from tensorbit.models import tasks
from tensorbit.pattern import ceil_div

STEP_TOKENS = 1024  # at least
MOST_STEPS = 4096  # a longer run takes larger steps, which suit a GPU
WARM_UP = 10  # steps
WATCHED = 8  # windows that are held out of training
WATCHED_DOCUMENTS = 64  # likewise, for an encoder
MOST_DOCUMENTS = 1 << 18
LOOKS = 8  # at the held-out loss, after the start
PASSES = 7  # a token's cost, in the products of a forward pass: four such, and the rest of a step


@dataclass(frozen=True)
class Schedule:
    tokens: int
    length: int  # of a sample, on average
    devices: int
    peak: float
    watched: int = WATCHED

    @property
    def batch(self) -> int:
        """Windows in a step, on all devices together."""
        tokens = min(self.tokens, max(STEP_TOKENS, self.tokens // MOST_STEPS))
        return ceil_div(tokens, self.length * self.devices) * self.devices

    @property
    def steps(self) -> int:
        return ceil_div(self.tokens, self.batch * self.length)

    def lessons(self, windows: int) -> int:
        """Steps in one reading of the text. Every reading deals the windows out alike."""
        return ceil_div(windows, self.batch)

    def rate(self, step: int) -> float:
        return self.peak * min(1, (step + 1) / WARM_UP) * (1 - step / self.steps)

    def looks_after(self, done: int) -> bool:
        """Looking takes at most a tenth of the time."""
        return done == self.steps or done % max(self.steps // LOOKS, ceil_div(5 * self.watched, self.batch)) == 0


def watched(task: str) -> int:
    return WATCHED_DOCUMENTS if task in tasks.ENCODERS else WATCHED


def samples_needed(tokens: int, length: int, task: str) -> int:
    """Enough for a run, even of short sentences or small images."""
    if task == tasks.LANGUAGE:
        return ceil_div(tokens, length) + WATCHED
    return min(MOST_DOCUMENTS, ceil_div(tokens, 128 if task == tasks.IMAGES else min(16, length))) + watched(task)


def memory(inside: float, outside: float, width: int, devices: int) -> float:
    """Bytes on each device, without activations, for weights in and outside the blocks and products of `width` bytes.

    A trained weight has its value and two moments in fp32, its mask, and its rounded value, slope and teacher.
    """
    return inside * (12 + 2 + 3 * width) / devices + 2 * width * outside
