"""Time a model that writes no text, beside its source in plain transformers. They take turns on the same samples."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorbit.evaluate.results import Latency, Paired
from tensorbit.evaluate.shipped import Predictor
from tensorbit.formats.store import Store
from tensorbit.machine import free_memory
from tensorbit.models.modality import modality_of
from tensorbit.models.skeleton import plain_model
from tensorbit.runtime.encoders import BATCH

ROUNDS = 9
BUDGET_SECONDS = 4.0  # for each of the two measures; a slow model gets one round
BYTES_PER_WEIGHT = 8  # of the source, as stored and in fp32, and of the compressed model


@torch.no_grad()
def latency(source: Store, compressed: Predictor, samples: Tensor, threads: int) -> Latency | None:
    """On the CPU. None if the two do not fit in memory together. The samples come longest first."""
    if BYTES_PER_WEIGHT * sum(entry.count for entry in source.entries.values()) > free_memory():
        return None
    reference = plain_model(source)
    modality = modality_of(source, reference)
    models = [lambda batch: modality.rows(reference(**modality.arguments(batch)), batch), compressed.predict]
    middle = len(samples) // 2
    first = max(0, middle - BATCH // 2)
    batch = modality.trimmed(samples[first : first + BATCH])
    return Latency(
        alone=_milliseconds(models, modality.trimmed(samples[middle : middle + 1])),
        in_batch=_milliseconds(models, batch),
        batch=len(batch),
        threads=threads,
    )


def _milliseconds(models: Sequence[Callable[[Tensor], object]], batch: Tensor) -> Paired:
    """The medians, for each sample."""

    def timed(model: Callable[[Tensor], object]) -> float:
        began = time.perf_counter()
        model(batch)
        return 1000 * (time.perf_counter() - began) / len(batch)

    for model in models:  # the first call may compile
        model(batch[:1])
    deadline = time.monotonic() + BUDGET_SECONDS
    rounds = [[timed(model) for model in models]]
    while len(rounds) < ROUNDS and time.monotonic() < deadline:
        rounds.append([timed(model) for model in models])
    dense, compressed = (statistics.median(times) for times in zip(*rounds, strict=True))
    return Paired(dense=dense, compressed=compressed)
