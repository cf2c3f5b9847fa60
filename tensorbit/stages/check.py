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
from tensorbit.models.tokenizer import open_side_files
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import parse_sparsity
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
    rehearse(network, blank_images(network.store) if network.vision else torch.tensor([[0, 1, 0], [1, 0, 1]]))
    dense_reasons(network, parse_sparsity(sparsity), ignore)
    network.device, network.precision = place, rough_dtype(place)
    for text in texts:
        _check_text(network, text, cluster)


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
