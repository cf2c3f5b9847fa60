"""Refuse what cannot work, before the weights are downloaded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorbit import hub
from tensorbit.artifacts import wait_for_lock
from tensorbit.compress.selection import dense_reasons
from tensorbit.data.images import blank_images
from tensorbit.data.own_text import require_feasible
from tensorbit.devices import choose_device
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError, say
from tensorbit.formats.checkpoint import INDEX, SIDE_FILES, read_header
from tensorbit.matmul import rough_dtype
from tensorbit.models.network import CPU, Network
from tensorbit.models.rehearsal import Blank, rehearse
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import Pattern
from tensorbit.pipeline.task import Task
from tensorbit.recipe import SELF


def run(task: Task) -> list[Path]:
    settings, device = task.settings, CPU
    if not task.cluster:  # there, the submit host's hardware says nothing about the nodes'
        backend = choose_device(settings["device"])
        say(f"Using the {backend.name.upper()} kernels: {backend.reason}.")
        device = backend.torch()
    with wait_for_lock(task.results / "texts" / ".lock", quiet=True):  # a sweep's checks fetch the same files
        fetched = _fetch_small_files(task) + [
            _fetch_text(task, t["text"]) for t in settings["texts"] if "address" in t["text"]
        ]
    side = task.side_files()
    label = Path(task.job.place["model"] or settings["source"]["name"])
    network = Network(Blank(label, "blank", _entries(task), side.files))
    rehearse(network, blank_images(network.store) if network.vision else torch.tensor([[0, 1, 0], [1, 0, 1]]))
    dense_reasons(network, Pattern.parse(settings["sparsity"]), settings["ignore"])
    network.device, network.precision = device, rough_dtype(device)
    for text in settings["texts"]:
        _check_text(network, text, task.cluster)
    return fetched


def _repository(task: Task) -> hub.Repository:
    return hub.Repository(task.settings["source"]["name"], task.settings["source"]["revision"])


def _fetch_small_files(task: Task) -> list[Path]:
    listed = {} if task.job.place["model"] else task.settings["source"]["files"]
    names = [name for name in listed if name in (*SIDE_FILES, INDEX)]
    for name in names:
        _repository(task).fetch(name, listed[name], task.model_folder / name)
    return [task.model_folder / name for name in names]


def _fetch_text(task: Task, text: dict[str, Any]) -> Path:
    repository, file = hub.dataset_file(text["address"])
    replace(repository, revision=text["revision"]).fetch(file, text, task.dataset_path(text))
    return task.dataset_path(text)


def _entries(task: Task) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, listed in task.settings["source"]["files"].items():
        if name not in (*SIDE_FILES, INDEX):
            entries |= {key: entry for key, (entry, _) in _header(task, name, listed["size"]).items()}
    return entries


def _header(task: Task, name: str, size: int) -> dict[str, tuple[Entry, int]]:
    try:
        with (task.model_folder / name).open("rb") as file:
            return read_header(file, name, size)
    except (FileNotFoundError, TensorbitError):
        if task.job.place["model"]:
            raise
    return read_header(_repository(task).header(name, size), name, size)


def _check_text(network: Network, text: dict[str, Any], cluster: bool) -> None:
    role, kind = text["role"], text["text"]["kind"]
    if network.vision != (kind == "images"):
        wanted = "a folder of images" if network.vision else "a text file, or `self`"
        raise TensorbitError(f"{role} does not suit {network.label}. Set it to {wanted}.")
    if network.vision:
        return
    if "tokenizer.json" not in network.store.files:
        raise TensorbitError(f"{network.label} has no tokenizer. Put its tokenizer.json beside the weights.")
    Vocabulary(network.store)
    if text["length"] > network.context:
        raise TensorbitError(
            f"sequence_length is {text['length']}. Lower it to this model's {network.context} positions."
        )
    if kind == SELF and not cluster:
        require_feasible(network, text["count"], text["length"], role)
