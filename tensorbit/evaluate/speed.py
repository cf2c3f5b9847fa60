"""Take a quick reading of decoding speed. The models take turns, so a busy machine slows them alike."""

import statistics
import time
from collections.abc import Sequence

from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner

ROUNDS = 5
ROUND_TOKENS = 8
BUDGET_SECONDS = 6.0  # for all rounds; a slow model's round is cut short at half of it


def decoding_speeds(models: Sequence[Runner]) -> list[float]:
    """Return each model's median tokens per second."""
    rounds = [[_time_round(model) for model in models]]
    deadline = time.monotonic() + BUDGET_SECONDS  # the first round, which may compile, does not count
    while len(rounds) < ROUNDS and time.monotonic() < deadline:
        if min(rounds[-1]) <= ROUND_TOKENS / BUDGET_SECONDS:  # another round would take the whole budget
            break
        rounds.append([_time_round(model) for model in models])
    return [statistics.median(speeds) for speeds in zip(*rounds, strict=True)]


def _time_round(model: Runner) -> float:
    for _ in model.run(Generation([0], ROUND_TOKENS + 1, model.engine.context)):
        if model.statistics.step_seconds > BUDGET_SECONDS / 2:
            break
    return model.statistics.tokens_per_second
