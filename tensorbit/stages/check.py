"""Refuse what cannot work, before the weights are downloaded."""

from pathlib import Path
from typing import Any

import torch

from tensorbit import hub
from tensorbit.artifacts import write_bytes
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
from tensorbit.models.source import open_side_files
from tensorbit.models.tasks import IMAGES
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import parse_sparsity
from tensorbit.pipeline.keys import SETTING
from tensorbit.recipe import SELF


def check(
    checked: Path,
    source: dict[str, Any],
    sparsity: str,
    ignore: list[str],
    texts: list[dict[str, Any]],
    device: str,
    cluster: bool,
    downloaded: str,
    model: Path | None = None,
) -> None:
    """Leaves the config and tokenizer in `checked`. `downloaded` is where the Hub's files lie, if any has arrived."""
    place, folder = CPU, model or Path(downloaded)
    if not cluster:  # there, the submit host's hardware says nothing about the nodes'
        backend = choose_device(device)
        say(f"Using the {backend.name.upper()} kernels: {backend.reason}.")
        place = backend.torch()
    repository = None if model else hub.Repository(source["name"], source["revision"])
    entries: dict[str, Entry] = {}
    for name, listed in source["files"].items():
        if name not in (*SIDE_FILES, INDEX):
            entries |= {key: found[0] for key, found in _header(folder / name, listed["size"], repository).items()}
        elif repository and not hub.is_whole(folder / name, listed):
            repository.fetch(name, listed, checked / name)
        else:
            write_bytes(checked / name, (folder / name).read_bytes())
    side = open_side_files(model or checked)
    network = Network(Blank(model or Path(source["name"]), "blank", entries, side.files))
    rehearse(network, _blank_samples(network))
    dense_reasons(network, parse_sparsity(sparsity), ignore)
    network.device, network.precision = place, rough_dtype(place)
    for text in texts:
        _check_text(network, text, cluster)


def _blank_samples(network: Network) -> torch.Tensor:
    if network.modality.task == IMAGES:
        return blank_images(network.store)
    tokens = torch.tensor([[5, 4, 5], [4, 5, 4]])
    return tokens if network.modality.causal else torch.stack([tokens, 0 * tokens], -1)


def _header(path: Path, size: int, repository: hub.Repository | None) -> dict[str, tuple[Entry, int]]:
    try:
        with path.open("rb") as file:
            return read_header(file, path.name, size)
    except (FileNotFoundError, TensorbitError):
        if repository is None:
            raise
    return read_header(repository.header(path.name, size), path.name, size)


def _check_text(network: Network, text: dict[str, Any], cluster: bool) -> None:
    role, kind = text["role"], text["text"]["kind"]
    # Where a model samples no text, its evaluation follows its calibration.
    require_suited(network, kind, "calibration" if (role, kind) == ("evaluation", SELF) else SETTING.get(role, role))
    if kind == "images":
        return
    if "tokenizer.json" not in network.store.files:
        raise TensorbitError(f"{network.label} has no tokenizer. Put its tokenizer.json beside the weights.")
    Vocabulary(network.store)
    if network.modality.causal and text["length"] > network.context:
        raise TensorbitError(
            f"sequence_length is {text['length']}. Lower it to this model's {network.context} positions."
        )
    if kind == SELF and not cluster:
        require_feasible(network, text["count"], text["length"], role)


def require_suited(network: Network, kind: str, setting: str) -> None:
    modality = network.modality
    if (modality.task == IMAGES) != (kind == "images") or (kind == SELF and not modality.causal):
        wanted = "a folder of images" if modality.task == IMAGES else "a text file" + ", or `self`" * modality.causal
        raise TensorbitError(f"{setting} does not suit {network.label}, which {modality.purpose}. Set it to {wanted}.")
