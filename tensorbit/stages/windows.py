"""Make the windows of tokens, or the images, for calibration, distillation or evaluation."""

import hashlib
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorbit.data.documents import Corpus
from tensorbit.data.samples import Samples, read_samples
from tensorbit.errors import TensorbitError, say, warn
from tensorbit.formats.arrays import load_array, save_arrays
from tensorbit.formats.container import Container
from tensorbit.models.source import open_side_files
from tensorbit.models.tasks import LANGUAGE, PADDING
from tensorbit.pipeline.inputs import dataset_files
from tensorbit.pipeline.texts import (
    DISTILLATION,
    EVALUATION,
    HELD_OUT,
    LONG_SAMPLED,
    QUESTIONS,
    SETTING_OF_ROLE,
    TextRequest,
)
from tensorbit.provenance import WindowFacts, WindowsResult
from tensorbit.recipe import SELF
from tensorbit.stages.context import JobContext

if TYPE_CHECKING:
    from torch import Tensor

USERS_KIND = "your text"
PAUSE = 30  # between saves, in units of a save's own time


def windows(job: JobContext[TextRequest]) -> None:
    request = job.settings
    samples = _sample(job) if request.text.kind == SELF else _read(job)
    if request.joined:
        samples = _join(job, samples)
    if samples.reading:
        say(f"The {request.role} text {samples.reading}")
    result = WindowsResult(record=_facts(request, samples.values), warnings=_warnings(job, len(samples.values)))
    for warning in result.warnings:
        warn(warning)
    if max(samples.labels, default=-1) >= 0:
        result = result.replace(labels=list(samples.labels))
    if samples.kinds:
        result = result.replace(kinds=list(samples.kinds))
    arrays = {"array": samples.values}
    if samples.searches:
        arrays["searches"] = samples.searches.samples
        result = result.replace(searches=samples.searches.searches)
    result.write(job.output / "windows.json")
    save_arrays(job.output / "windows.part", arrays, {})


def _join(job: JobContext[TextRequest], default: Samples) -> Samples:
    """The user's windows follow the default ones."""
    request = job.settings
    own = load_array(job.input("joined", "windows.part"))
    if request.split:
        is_held_out = np.arange(len(own)) % HELD_OUT == 1  # so that a text of two windows serves both uses
        own = own[is_held_out if request.role == EVALUATION else ~is_held_out]
    kinds = [*default.kinds, *[USERS_KIND] * len(own)] if default.kinds else []
    return Samples(np.concatenate([default.values, own]), kinds=kinds)


def _warnings(job: JobContext[TextRequest], count: int) -> list[str]:
    request = job.settings
    name = request.text.name
    warnings = []
    if count < request.count and request.role != DISTILLATION:  # which says how often it reads them
        warnings.append(f"{name} gives only {count} of the {request.count} {request.role} samples.")
    if request.avoid and not _is_held_out(job):
        warnings.append(
            f"Calibration and evaluation both use {name}. Their samples differ as far as it is long "
            "enough, but the result flatters the model."
        )
    return warnings


def _is_held_out(job: JobContext[TextRequest]) -> bool:
    """Only a model that writes no text has samples held out for it, and only if calibration leaves some."""
    request = job.settings
    if job.request.model.task == LANGUAGE or request.reused:
        return False
    if request.text.kind == "images":
        return True
    documents = Corpus(_files(job), request.column).documents()
    return next(islice(documents, request.avoid, None), None) is not None


def _facts(request: TextRequest, values: np.ndarray) -> WindowFacts:
    text = request.text
    sampled_name = "short questions sampled by the model" if request.role == QUESTIONS else "the default text"
    if request.joined:
        sampled_name += f" and {request.joined.name}"
    tokens = None
    if text.kind != "images":
        ids = values if values.ndim == 2 else values[..., 0]  # a document's tokens have types too
        tokens = int((ids != PADDING).sum())
    return WindowFacts(
        name=text.name or sampled_name,
        digest=request.own_text.etag,
        samples=len(values),
        tokens=tokens,
        windows_sha256=hashlib.sha256(values.data).hexdigest(),
    )


def _files(job: JobContext[TextRequest]) -> list[Path]:
    if job.has("text"):
        return [job.input("text", name) for name in dataset_files(job.settings.text)]
    return [Path(path) for path in job.request.job.user_files]


def _read(job: JobContext[TextRequest]) -> Samples:
    """With the tokenizer that the check stage left, since the weights may not be here yet."""
    request = job.settings
    files = _files(job)
    store = open_side_files(job.inputs("check")[0])
    return read_samples(
        store,
        files,
        request.text.kind,
        request.column,
        request.count,
        request.length,
        request.avoid,
        request.role == EVALUATION,
    )


def text_seed(seed: int, role: str) -> int:
    """No two roles share a text."""
    if role == DISTILLATION:
        return (1 << 63) + seed
    if role == QUESTIONS:
        return (1 << 64) - 1 - seed
    return 2 * seed + 1 if role == EVALUATION else 2 * seed


def _sample(job: JobContext[TextRequest]) -> Samples:
    """Until the windows take its place, windows.part holds the pieces so far. Only this path imports torch."""
    import torch

    from tensorbit.stages.loading import source_network
    from tensorbit.writing import own_text

    request = job.settings
    saved = job.output / "windows.part"
    done = [torch.tensor(piece) for piece in _saved_pieces(saved)]
    next_save = time.monotonic()

    def keep(pieces: "list[Tensor]") -> None:
        nonlocal next_save
        began = time.monotonic()
        if began < next_save:
            return
        job.confirm_inputs()
        arrays = {str(index): piece for index, piece in enumerate(pieces)}
        job.keep(save_arrays(saved, arrays, {"pieces": len(pieces)}))
        next_save = began + PAUSE * (time.monotonic() - began)

    network = source_network(job)
    seed = text_seed(request.seed, request.role)
    sizes = request.count, request.length
    if request.role not in LONG_SAMPLED:
        return own_text.default_windows(network, *sizes, seed, request.role, done, keep)
    own_text.require_feasible(network, *sizes, SETTING_OF_ROLE[request.role])
    if request.role == DISTILLATION:
        return own_text.distillation_windows(network, *sizes, seed, request.role, done, keep)
    return Samples(
        own_text.sample_windows(network, *sizes, seed, request.role, own_text.ONLY_QUESTIONS, done, keep).numpy()
    )


def _saved_pieces(path: Path) -> list[np.ndarray]:
    with suppress(OSError, TensorbitError):
        saved = Container(path)
        saved.check_bytes()
        return [saved.read(str(index)) for index in range(saved.provenance.get("pieces", 0))]
    return []
