"""Make the windows of tokens, or the images, for calibration or for evaluation."""

import hashlib
from pathlib import Path

import numpy as np

from tensorbit.artifacts import write_json
from tensorbit.data.images import load_images
from tensorbit.data.windows import text_windows
from tensorbit.errors import TensorbitError, warn
from tensorbit.formats.arrays import save_array
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pipeline.task import Task
from tensorbit.recipe import SELF


def run(task: Task) -> list[Path]:
    settings, text = task.settings, task.settings["text"]
    windows, warnings = _sample(task) if text["kind"] == SELF else _read(task), []
    if len(windows) < settings["count"]:
        warnings.append(
            f"{text['name']} gives only {len(windows)} of the {settings['count']} {settings['role']} samples."
        )
    if settings["avoid"]:
        warnings.append(
            f"Calibration and evaluation both use {text['name']}. Their samples differ as far as it is long "
            "enough, but the result flatters the model."
        )
    for warning in warnings:
        warn(warning)
    record = {
        "name": text.get("name", "sampled by the model"),
        "digest": text.get("etag"),
        "samples": len(windows),
        "tokens": None if text["kind"] == "images" else windows.size,
        "windows_sha256": hashlib.sha256(windows.data).hexdigest(),
    }
    write_json(task.out / "windows.json", {"record": record, "warnings": warnings})
    return [save_array(task.out / "windows.part", windows), task.out / "windows.json"]


def _read(task: Task) -> np.ndarray:
    settings, store = task.settings, task.side_files()
    paths = [Path(path) for path in task.job.place["paths"]] or [task.dataset_path(settings["text"])]
    if settings["text"]["kind"] == "images":
        return np.ascontiguousarray(load_images(store, paths).numpy())
    shape = settings["count"], settings["length"], settings["avoid"]
    windows = text_windows(paths[0], settings["column"], Vocabulary(store), *shape)
    if windows.max() >= store.json("config.json").get("vocab_size", np.inf):
        raise TensorbitError(
            f"{paths[0]} gives token {windows.max()}, which the model lacks. Use the model's own tokenizer."
        )
    return windows


def _sample(task: Task) -> np.ndarray:
    from tensorbit.data.own_text import sample_windows

    settings, network = task.settings, task.network()
    seed = 2 * settings["seed"] + (settings["role"] == "evaluation")  # the two never share a text
    start = Vocabulary(network.store).start
    return sample_windows(network, start, settings["count"], settings["length"], seed, settings["role"]).numpy()
