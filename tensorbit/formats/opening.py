"""Open any supported file or folder, and supply what the original's files lack."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorbit.errors import TensorbitError, warn
from tensorbit.formats import container, tb01
from tensorbit.formats.checkpoint import SIDE_FILES, TOKENIZER_FILES, Checkpoint, licence_files, side_files
from tensorbit.formats.llama import DEFAULTS, EMBEDDING, HEAD, Shape
from tensorbit.formats.patterns import find_patterns
from tensorbit.formats.store import Store
from tensorbit.formats.tb01_writer import CONFIG_KEYS
from tensorbit.formats.verify import verify_store


def open_store(path: Path) -> Store:
    if path.is_dir():
        if (path / "manifest.json").is_file() or any(path.glob("*.tb")):
            return tb01.Original(path)
        return open_store(path / "model.tbm") if (path / "model.tbm").is_file() else _checkpoint(path)
    if not path.is_file():
        raise TensorbitError(f"There is no file or folder {path}. Check the path.")
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(container.MAGIC):
        return container.Container(path)
    if start.startswith(tb01.MAGIC):
        return tb01.Original(path)
    if path.suffix == ".safetensors" or start[8:] == b"{":
        return _checkpoint(path)
    raise TensorbitError(f"{path} is empty or has the wrong magic. Give a .tbm, .tb or .safetensors file.")


def _checkpoint(path: Path) -> Store:
    find_patterns(store := Checkpoint(path))
    return store


def open_runnable(path: Path, config: Path | None = None, tokenizer: Path | None = None) -> Store:
    """A checked store that has a config."""
    store = open_store(path)
    # The original's files have no checksums, and packing a crowded group would drop weights.
    verify_store(store) if isinstance(store, tb01.Original) else store.check_bytes()
    supply(store, config, tokenizer)
    if "config.json" not in store.files:
        raise TensorbitError(f"{path} holds no usable config. Name the source's config.json with --config.")
    for note in store.notes:
        warn(note)
    return store


def supply(store: Store, config: Path | None, tokenizer: Path | None) -> None:
    """Attach a config and a tokenizer, each a file or a model's folder, and restore lost shapes."""
    for given, main, names in ((config, "config.json", SIDE_FILES[:3]), (tokenizer, "tokenizer.json", TOKENIZER_FILES)):
        if given is not None:
            found = (
                {name: given / name for name in names if (given / name).is_file()} if given.is_dir() else {main: given}
            )
            if main not in found or not found[main].is_file():
                raise TensorbitError(f"There is no {main} at {given}. Name the file, or the model's folder.")
            store.files.update({name: path.read_bytes for name, path in found.items()})
    if config and config.is_dir():
        store.files |= {name: (config / name).read_bytes for name in licence_files(side_files(config))}
    if "config.json" not in store.files and (settings := _from_original(store)):
        store.files["config.json"] = json.dumps(settings, indent=1).encode().__bytes__
    if "config.json" in store.files and store.flat:
        _restore_shapes(store)


def _from_original(store: Store) -> dict[str, Any] | None:
    original = store.provenance.get("original")
    if (
        not isinstance(original, dict)
        or "num_heads" not in original
        or str(original.get("architecture")) not in DEFAULTS
    ):
        return None
    blocks = [int(found[1]) for name in store.entries if (found := re.match(r"model\.layers\.(\d{1,4})\.", name))]
    return {
        **{names[0]: original[key] for key, names in CONFIG_KEYS.items() if key in original},
        "model_type": original["architecture"],
        "num_hidden_layers": max(blocks, default=0) + 1,
        "tie_word_embeddings": HEAD not in store.entries,
    }


def _restore_shapes(store: Store) -> None:
    config = store.json("config.json")
    if str(config.get("model_type")) not in DEFAULTS:
        return
    try:
        shapes = Shape.of({**DEFAULTS[config["model_type"]], **config}).tensors()
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise TensorbitError(f"The config of {store.path} is not valid ({error!r}). Name one with --config.") from error
    for name, shape in {**shapes, HEAD: shapes[EMBEDDING]}.items():
        if name in store.flat and math.prod(shape) == store.entries[name].count:
            store.entries[name] = replace(store.entries[name], shape=shape)
            store.flat.remove(name)
