"""Take a quick reading of decoding speed. The models take turns, so a busy machine slows them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence

from tensorbit.formats.store import Store
from tensorbit.runtime.generation import Generation
from tensorbit.runtime.runner import Runner

ROUNDS = 5
ROUND_TOKENS = 8
BUDGET_SECONDS = 6.0  # for all rounds; a slow model's round is cut short at half of it
MOST_BYTES_TOGETHER = 4 << 30  # larger models are in memory one at a time


def decoding_speeds(openers: Sequence[Callable[[], Store]], threads: int) -> list[float]:
    """Return each model's median tokens per second."""
    stores = [open_store() for open_store in openers]
    if sum(store.stored_bytes(name) for store in stores for name in store.entries) <= MOST_BYTES_TOGETHER:
        return _medians([Runner(store, threads=threads, guess=False) for store in stores])
    speeds = []
    for open_store in openers:
        gc.collect()  # a model holds cycles, which keep its file mapped
        speeds += _medians([Runner(open_store(), threads=threads, guess=False)])
    return speeds


def _medians(models: Sequence[Runner]) -> list[float]:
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
