"""Make the windows of tokens, or the images, for calibration or for evaluation."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.artifacts import write_json
from tensorbit.data.images import load_images
from tensorbit.data.windows import text_windows
from tensorbit.errors import TensorbitError, warn
from tensorbit.formats.arrays import save_array
from tensorbit.formats.store import Store
from tensorbit.models.tokenizer import open_side_files, open_source
from tensorbit.models.vocabulary import Vocabulary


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
    files: Sequence[Path] = (),
    checked: Sequence[Path] = (),
    model: Path | None = None,
) -> None:
    """Text is sampled from the `model`, or read from `files` with the tokenizer that was `checked`."""
    if model:
        rows = _sample(model, role, samples, length, seed, device)
    else:
        files = [files[0] / text["name"]] if "address" in text else files
        rows = _read(open_side_files(checked[0]), files, text["kind"], column, samples, length, avoid)
    warnings = []
    if len(rows) < samples:
        warnings.append(f"{text['name']} gives only {len(rows)} of the {samples} {role} samples.")
    if avoid:
        warnings.append(
            f"Calibration and evaluation both use {text['name']}. Their samples differ as far as it is long "
            "enough, but the result flatters the model."
        )
    for warning in warnings:
        warn(warning)
    facts = {
        "name": text.get("name", "sampled by the model"),
        "digest": text.get("etag"),
        "samples": len(rows),
        "tokens": None if text["kind"] == "images" else rows.size,
        "windows_sha256": hashlib.sha256(rows.data).hexdigest(),
    }
    write_json(record, {"record": facts, "warnings": warnings})
    save_array(tokens, rows)


def _read(
    store: Store, files: Sequence[Path], kind: str, column: str, count: int, length: int, avoid: int
) -> np.ndarray:
    if kind == "images":
        return np.ascontiguousarray(load_images(store, files).numpy())
    rows = text_windows(files[0], column, Vocabulary(store), count, length, avoid)
    if rows.max() >= store.json("config.json").get("vocab_size", np.inf):
        raise TensorbitError(
            f"{files[0]} gives token {rows.max()}, which the model lacks. Use the model's own tokenizer."
        )
    return rows


def _sample(model: Path, role: str, count: int, length: int, seed: int, device: str) -> np.ndarray:
    from tensorbit.data.own_text import sample_windows
    from tensorbit.stages.loading import open_network

    network = open_network(open_source(model), device)
    seed = 2 * seed + (role == "evaluation")  # the two never share a text
    return sample_windows(network, Vocabulary(network.store).start, count, length, seed, role).numpy()
