"""Make the windows of tokens, or the images, for calibration or for evaluation."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorbit.artifacts import write_json
from tensorbit.data.samples import Samples, read_samples
from tensorbit.errors import TensorbitError, say, warn
from tensorbit.formats.arrays import save_array, save_arrays
from tensorbit.formats.container import Container
from tensorbit.models.source import open_side_files, open_source
from tensorbit.pipeline.inputs import dataset_files
from tensorbit.stages.work import Work

PAUSE = 30  # between saves, in units of a save's own time


def windows(
    tokens: Path,
    record: Path,
    role: str,
    text: dict[str, Any],
    samples: int,
    length: int,
    avoid: int,
    column: str,
    seed: int,
    device: str,
    work: Work,
    files: Sequence[Path] = (),
    checked: Sequence[Path] = (),
    model: Path | None = None,
) -> None:
    """Text is sampled from the `model`, or read from `files` with the tokenizer that was `checked`."""
    if model:
        rows, labels, reading = Samples(_sample(model, tokens, role, samples, length, seed, device, work))
    else:
        files = [files[0] / name for name in dataset_files(text)] if "address" in text else files
        store = open_side_files(checked[0])
        rows, labels, reading = read_samples(store, files, text["kind"], column, samples, length, avoid)
    if reading:
        say(f"The {role} text {reading}")
    warnings = []
    if len(rows) < samples and role != "distillation":  # which says how often it reads them
        warnings.append(f"{text['name']} gives only {len(rows)} of the {samples} {role} samples.")
    if avoid:
        warnings.append(
            f"Calibration and evaluation both use {text['name']}. Their samples differ as far as it is long "
            "enough, but the result flatters the model."
        )
    for warning in warnings:
        warn(warning)
    facts = {
        "name": text.get("name", f"{'chats and prose ' * ('chats' in text)}sampled by the model"),
        "digest": text.get("etag"),
        "samples": len(rows),
        "tokens": None if text["kind"] == "images" else int((rows.reshape(*rows.shape[:2], -1)[..., 0] >= 0).sum()),
        "windows_sha256": hashlib.sha256(rows.data).hexdigest(),
    }
    write_json(
        record, {"record": facts, "warnings": warnings, **({"labels": labels} if max(labels, default=-1) >= 0 else {})}
    )
    save_array(tokens, rows)


def text_seed(seed: int, role: str) -> int:
    """No two roles share a text."""
    return (1 << 63) + seed if role == "distillation" else 2 * seed + (role == "evaluation")


def _sample(model: Path, saved: Path, role: str, count: int, length: int, seed: int, device: str, work: Work) -> Any:
    """Until the windows take its place, `saved` holds the pieces so far."""
    import torch

    from tensorbit.data.own_text import sample_windows
    from tensorbit.stages.loading import open_network

    done, due = [], time.monotonic()
    with suppress(OSError, TensorbitError):
        (found := Container(saved)).check_bytes()
        done = [torch.tensor(found.read(str(index))) for index in range(found.provenance.get("pieces", 0))]
    if done:
        say(f"sample {role} text: keeping {sum(map(len, done))} of {count} windows.")

    def keep(pieces: list[torch.Tensor]) -> None:
        nonlocal due
        if (began := time.monotonic()) >= due:
            work.confirm()
            work.keep(save_arrays(saved, {str(i): piece for i, piece in enumerate(pieces)}, {"pieces": len(pieces)}))
            due = began + PAUSE * (time.monotonic() - began)

    network = open_network(open_source(model), device)
    return sample_windows(network, count, length, text_seed(seed, role), role, done, keep).numpy()
