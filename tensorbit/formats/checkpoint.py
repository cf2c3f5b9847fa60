"""Hugging Face checkpoints: which files make a model, and a view of its safetensors."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from tensorbit.dtypes import DTYPES
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import with_embedding_named
from tensorbit.formats.store import MAX_INDEX, Store, is_count, is_file_name, is_name, is_shape, parse_object

INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
)
# sentence-transformers names a module's folder by its place and its kind.
NESTED_FILES = (
    "1_Pooling/config.json",
    *(
        f"{place}_{kind}/config.json"
        for place in range(2, 7)
        for kind in ("Normalize", "Dense", "LayerNorm", "Dropout")
    ),
    *(f"{place}_{kind}/model.safetensors" for place in range(2, 7) for kind in ("Dense", "LayerNorm")),
)
EMBEDDING_FILES = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", *NESTED_FILES
CONFIG_FILES = "config.json", "generation_config.json", "preprocessor_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TEKKEN = "tekken.json"  # Mistral's own tokenizer, which is large, and so taken only where there is no other
SIDE_FILES = *CONFIG_FILES, *TOKENIZER_FILES, *EMBEDDING_FILES, TEKKEN
NAMED_TEMPLATE = re.compile(r"additional_chat_templates/(\w[\w-]{0,63})\.jinja", re.ASCII)
# These shape no weight, so they are no part of a model's identity. They travel with it all the same.
CARD = "README.md"
LICENCES = r"(?i:(LICEN[SC]E|COPYING|NOTICE|USE_POLICY)([-_.][\w.-]{1,40})?)"
LICENCE_FILES = rf"README\.md|{LICENCES}|(video_pre)?processor_config\.json|chat_template\.json"
_DTYPE_BY_SAFETENSORS_NAME = {dtype.safetensors: name for name, dtype in DTYPES.items()}


def is_carried_name(value: object) -> bool:
    """Whether a container may hold a file of this name."""
    return is_file_name(value) or (isinstance(value, str) and is_side_file(value))


def is_side_file(name: str) -> bool:
    """Whether it is a model's config, a part of its tokenizer, or the like."""
    return name in SIDE_FILES or NAMED_TEMPLATE.fullmatch(name) is not None


def is_adapter(present: Collection[str]) -> bool:
    """A merged model may have kept an adapter's config."""
    has_model = "config.json" in present and ("model.safetensors" in present or INDEX in present)
    return ADAPTER_CONFIG in present and (not has_model or ADAPTER_WEIGHTS in present)


def small_files(present: Collection[str]) -> list[str]:
    """Those of a model's files that affect a result, apart from the weights."""
    names = [name for name in SIDE_FILES if name in present and (name != TEKKEN or "tokenizer.json" not in present)]
    names += sorted(filter(NAMED_TEMPLATE.fullmatch, present))
    return [*names, ADAPTER_CONFIG] if is_adapter(present) else names


def weight_files(model: str, present: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """The files that hold the weights: those that the index lists, never a stray copy beside them."""
    if is_adapter(present):
        return [_adapter_weights(model, present)]
    if "config.json" not in present:
        raise TensorbitError(f"{model} has no config.json. Give a Hugging Face model's id or folder.")
    if "model.safetensors" in present:
        return ["model.safetensors"]
    if INDEX not in present:
        raise TensorbitError(
            f"{model} has neither model.safetensors nor {INDEX}. Pickled weights (.bin, .pt) are never "
            "loaded: convert them to safetensors first."
        )
    weight_map = parse_object(read(INDEX), f"{INDEX} of {model}").get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(map(is_file_name, weight_map.values())):
        raise TensorbitError(f"{INDEX} of {model} has no valid weight_map. Fetch it again.")
    names = sorted(set(weight_map.values()))
    if missing := [name for name in names if name not in present]:
        raise TensorbitError(f"{model} lacks {', '.join(missing)}, which its index lists. Fetch it again.")
    return names


def _adapter_weights(model: str, present: Collection[str]) -> str:
    if "model.safetensors" in present or INDEX in present:
        raise TensorbitError(
            f"{model} holds both a whole model and an adapter, which may be merged into it already. "
            "Give a folder with only one of them."
        )
    if ADAPTER_WEIGHTS not in present:
        raise TensorbitError(
            f"{model} is an adapter without {ADAPTER_WEIGHTS}. Pickled weights (.bin, .pt) are never loaded: "
            "save it again with peft."
        )
    return ADAPTER_WEIGHTS


def _present(folder: Path) -> set[str]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *map(folder.joinpath, NESTED_FILES)]
    return {str(path.relative_to(folder)) for path in paths if path.is_file()}


def needed_files(model: str, present: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Every file of a model that affects a result."""
    return [*small_files(present), *[INDEX] * (INDEX in present), *weight_files(model, present, read)]


def model_files(folder: Path) -> list[str]:
    return needed_files(str(folder), _present(folder), lambda name: (folder / name).read_bytes())


def holds_weights(name: str) -> bool:
    """Whether one of `needed_files` is read as tensors."""
    return not is_side_file(name) and name not in (INDEX, ADAPTER_CONFIG)


def licence_files(present: Iterable[str]) -> list[str]:
    """Pick the model card, the licences and the other files that shape no weight."""
    return sorted(name for name in present if re.fullmatch(LICENCE_FILES, name))


def side_files(folder: Path) -> dict[str, Callable[[], bytes]]:
    """Give a reader for each file that a container takes from a model's folder, apart from the weights."""
    present = _present(folder)
    return {name: (folder / name).read_bytes for name in (*small_files(present), *licence_files(present))}


def read_header(file: IO[bytes], name: str, size: int) -> dict[str, tuple[Entry, int]]:
    """List the tensors of a safetensors file of `size` bytes, each with the offset of its values."""
    prefix = file.read(8)  # the header's length
    if prefix == b"version ":
        raise TensorbitError(f"{name} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
    length = int.from_bytes(prefix, "little")
    if len(prefix) < 8 or length > min(MAX_INDEX, size - 8):
        raise TensorbitError(f"{name} is cut short, or is no safetensors file. Fetch it again.")
    header = parse_object(file.read(length), f"The header of {name}")
    header.pop("__metadata__", None)
    return {tensor: _parse_tensor(name, tensor, spec, 8 + length, size) for tensor, spec in sorted(header.items())}


def _parse_tensor(file: str, name: str, spec: object, data_start: int, file_size: int) -> tuple[Entry, int]:
    match spec:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, stop]} if (
            is_name(name) and is_shape(shape) and is_count(start) and is_count(stop)
        ):
            if dtype not in _DTYPE_BY_SAFETENSORS_NAME:
                raise TensorbitError(
                    f"{name} in {file} has type {dtype!r}. Start from the model before it was quantized."
                )
            entry = Entry(tuple(shape), _DTYPE_BY_SAFETENSORS_NAME[dtype])
            if data_start + stop > file_size:
                raise TensorbitError(f"{file} is cut short inside {name}. Fetch it again.")
            if stop - start == entry.dense_bytes:
                return entry, data_start + start
    raise TensorbitError(f"The header of {file} is damaged at {name!r}. Fetch it again.")


class Checkpoint(Store):
    """A model folder, or a lone safetensors file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "safetensors")
        self.places: dict[str, tuple[Path, int]] = {}  # each tensor's file, and its offset there
        if not path.is_dir():
            self._add(path)
            return
        for name in filter(holds_weights, model_files(path)):
            self._add(path / name)
        self.files = side_files(path)
        config = self.json("config.json")
        self.entries = with_embedding_named(config, self.entries)
        self.places = with_embedding_named(config, self.places)

    def _add(self, path: Path) -> None:
        with path.open("rb") as file:
            header = read_header(file, str(path), path.stat().st_size)
        for name, (entry, offset) in header.items():
            if name in self.entries:
                raise TensorbitError(f"{name} is in both {self.places[name][0]} and {path}. Fetch them again.")
            self.entries[name] = entry
            self.places[name] = path, offset

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        path, offset = self.places[name]
        data = self.mapper(path, offset, entry.dense_bytes).view(DTYPES[entry.dtype].numpy)
        return np.require(data.reshape(entry.shape), requirements=["ALIGNED"])
