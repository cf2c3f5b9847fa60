"""What guessing has lately gained and cost."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

LEARNING_RATE = 0.1  # the weight of the latest outcome in a running mean
TIMES_KEPT = 3


class Guess(NamedTuple):
    token: int
    chance: float  # that it is kept, which needs all the guesses before it to be kept too


class HitRates:
    """For each kind of guess, how often it has been right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._rates = list(priors)

    def __getitem__(self, kind: int) -> float:
        return self._rates[kind]

    def add(self, kind: int, is_right: bool) -> None:
        self._rates[kind] += LEARNING_RATE * (is_right - self._rates[kind])


class StepTimes:
    """The seconds of an engine's step, by its number of tokens. The least of the latest few ignores a busy moment."""

    def __init__(self) -> None:
        self._latest: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=TIMES_KEPT))

    def add(self, tokens: int, seconds: float) -> None:
        self._latest[tokens].append(seconds)

    def clear(self) -> None:
        self._latest.clear()

    def knows(self, tokens: int) -> bool:
        return len(self._latest.get(tokens, ())) > 1

    def seconds(self, tokens: int) -> float:
        """A step that has not been timed is taken to cost no more than a smaller one, so that it gets tried."""
        known = self._known(tokens)
        return min(self._latest[max(known)]) if known else 0.0

    def marginal_seconds(self, most_tokens: int) -> float:
        """Return what a further token costs, on average over the timed steps of up to `most_tokens`."""
        known = self._known(most_tokens)
        if len(known) < 2:
            return 0.0
        fewest, most = min(known), max(known)
        return max(0.0, self.seconds(most) - self.seconds(fewest)) / (most - fewest)

    def _known(self, most_tokens: int) -> list[int]:
        return [count for count in self._latest if count <= most_tokens and self.knows(count)]
