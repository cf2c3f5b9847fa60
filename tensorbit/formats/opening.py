"""Open any supported file or folder, and supply what the original's files lack."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

from tensorbit.errors import TensorbitError, warn
from tensorbit.formats import container, tb01
from tensorbit.formats.blueprint import blueprint_of
from tensorbit.formats.checkpoint import CONFIG_FILES, TOKENIZER_FILES, Checkpoint, licence_files, side_files
from tensorbit.formats.llama import HEAD
from tensorbit.formats.patterns import find_patterns
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.formats.widened import unquantized

DESCRIBED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # of which the original's index says enough


def open_store(path: Path) -> Store:
    """Open a file or a folder with the reader that its content calls for."""
    if path.is_dir():
        if (path / "manifest.json").is_file() or any(path.glob("*.tb")):
            return tb01.Original(path)
        if (path / "model.tbm").is_file():
            return open_store(path / "model.tbm")
        return _open_checkpoint(path)
    if not path.is_file():
        raise TensorbitError(f"There is no file or folder {path}. Check the path.")
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(container.MAGIC):
        return container.Container(path)
    if start.startswith(tb01.MAGIC):
        return tb01.Original(path)
    if is_gguf(path):
        from tensorbit.formats.gguf.file import GgufFile

        return GgufFile(path)
    if path.suffix == ".safetensors" or start[8:] == b"{":  # its JSON header follows a length of 8 bytes
        return _open_checkpoint(path)
    raise TensorbitError(f"{path} is empty or has the wrong magic. Give a .tbm, .tb, .gguf or .safetensors file.")


def is_gguf(path: Path) -> bool:
    """By its name or its start, since Ollama keeps such files without a suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _open_checkpoint(path: Path) -> Store:
    store = unquantized(Checkpoint(path))
    find_patterns(store)
    return store


def open_runnable(path: Path, config: Path | None = None, tokenizer: Path | None = None) -> Store:
    """Open a store, check it, and make sure that it has a config."""
    if is_gguf(path):
        raise TensorbitError(
            f"{path} is a GGUF file, which only `eval`, `inspect`, `verify` and `diff` take. Run it in llama.cpp, "
            "or give a model.tbm or the model that it was made from."
        )
    store = open_store(path)
    if isinstance(store, tb01.Original):
        verify_store(store)  # the original's files have no checksums, and packing a crowded group would drop weights
    else:
        store.check_bytes()
    attach_side_files(store, config, tokenizer)
    if "config.json" not in store.files:
        raise TensorbitError(f"{path} holds no usable config. Name the source's config.json with --config.")
    for note in store.notes:
        warn(note)
    return store


def attach_side_files(store: Store, config: Path | None, tokenizer: Path | None) -> None:
    """Attach a config and a tokenizer, each a file or a model's folder, and restore lost shapes."""
    if config is not None:
        _attach(store, config, "config.json", CONFIG_FILES)
    if tokenizer is not None:
        _attach(store, tokenizer, "tokenizer.json", TOKENIZER_FILES)
    if config is not None and config.is_dir():
        store.files |= {name: (config / name).read_bytes for name in licence_files(side_files(config))}
    if "config.json" not in store.files:
        _rebuild_config(store)
    if "config.json" in store.files and store.flat:
        _restore_shapes(store)


def _attach(store: Store, source: Path, required: str, names: tuple[str, ...]) -> None:
    """Attach a file under the name `required`, or those of `names` that a folder holds."""
    paths = {required: source}
    if source.is_dir():
        paths = {name: source / name for name in names if (source / name).is_file()}
    if required not in paths or not paths[required].is_file():
        raise TensorbitError(f"There is no {required} at {source}. Name the file, or the model's folder.")
    store.files |= {name: path.read_bytes for name, path in paths.items()}


def _rebuild_config(store: Store) -> None:
    """Make a config.json from the original's index, if that describes a model of the Llama family."""
    original = store.provenance.get("original")
    if not isinstance(original, dict) or "num_heads" not in original:
        return
    if str(original.get("architecture")) not in DESCRIBED_FAMILIES:
        return
    matches = (re.match(r"model\.layers\.(\d{1,4})\.", name) for name in store.entries)
    last_block = max((int(match[1]) for match in matches if match), default=0)
    config = {names[0]: original[key] for key, names in tb01.CONFIG_KEYS.items() if key in original}
    config["model_type"] = original["architecture"]
    config["num_hidden_layers"] = last_block + 1
    config["tie_word_embeddings"] = HEAD not in store.entries
    store.add_file("config.json", json.dumps(config, indent=1).encode())


def _restore_shapes(store: Store) -> None:
    """Give each flat tensor the shape that the config implies, where its size fits."""
    blueprint = blueprint_of(store)
    shapes = blueprint.tensors() if blueprint else {}
    for name, shape in shapes.items():
        if name in store.flat and math.prod(shape) == store.entries[name].count:
            store.entries[name] = replace(store.entries[name], shape=shape)
            store.flat.remove(name)
