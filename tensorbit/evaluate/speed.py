"""A quick reading of decoding speed. The models take turns, so whatever else the machine does slows them alike."""

import statistics
import time
from collections.abc import Sequence

from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner

ROUNDS, TOKENS = 5, 8
SECONDS = 6.0  # after which a slow model's round, and the rounds, are cut short


def decoding_speeds(models: Sequence[Runner]) -> list[float]:
    """Each one's median tokens a second."""
    rounds, began = [[_round(model) for model in models]], time.monotonic()
    while len(rounds) < ROUNDS and min(rounds[-1]) > TOKENS / SECONDS and time.monotonic() - began < SECONDS:
        rounds.append([_round(model) for model in models])
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def _round(model: Runner) -> float:
    for _ in model.run(Generation([0], TOKENS + 1, model.engine.context)):
        if model.statistics.step_seconds > SECONDS / 2:
            break
    return model.statistics.tokens_per_second
