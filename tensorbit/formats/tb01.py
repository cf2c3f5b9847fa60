"""Read the original Tensorbit's `.tb` files, containers and folders (docs/tb01.md)."""

import base64
import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from tensorbit.dtypes import DTYPES, itemsize
from tensorbit.encodings import Entry
from tensorbit.formats.checkpoint import is_carried_name
from tensorbit.formats.store import MAX_INDEX, Store, is_count, is_file_name, is_name, is_shape, parse_object
from tensorbit.pattern import MAX_M, Pattern

MAGIC = b"TB01"
VERSION = 1
HEADER = struct.Struct("<4sIIIQQQQB")  # the fields of `Header`
HEADER_BYTES = 4096  # with its padding
LENGTH_BYTES = 4  # a container ends with the length of its index
PRECISIONS = ("fp32", "fp16", "bf16", "fp64")
EXTENSION: Final = "tensorbit"  # our key in the index
SHA256_DIGITS = 64
# The original's config keys, and the Hugging Face names that hold each.
CONFIG_KEYS = {
    "num_layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("hidden_size", "n_embd"),
    "num_heads": ("num_attention_heads", "n_head"),
    "num_kv_heads": ("num_key_value_heads", "num_attention_heads", "n_head"),
    "intermediate_size": ("intermediate_size", "ffn_dim", "n_inner"),
    "vocab_size": ("vocab_size",),
    "max_seq_len": ("max_position_embeddings", "n_positions"),
    "norm_eps": ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
    "rope_theta": ("rope_theta",),
}


class Header(NamedTuple):
    """The start of each tensor. Its offsets count from there."""

    magic: bytes
    version: int
    n: int  # n and m are 0 in a dense tensor
    m: int
    weight_count: int
    mask_bytes: int
    weights_offset: int
    masks_offset: int
    precision: int  # an index into PRECISIONS

    @property
    def is_valid(self) -> bool:
        valid_pattern = self.n == self.m == 0 or 0 < self.n <= self.m <= MAX_M
        return self.magic == MAGIC and self.version == VERSION and self.precision < len(PRECISIONS) and valid_pattern


class ListedTensor(TypedDict, total=False):
    """A tensor in the index of a container, or in a folder's manifest.json."""

    name: str
    offset: int  # in a container
    file: str  # in a folder
    shape: Sequence[int]
    nm_n: int
    nm_m: int
    dtype: str
    num_weights: int
    num_mask_bytes: int


class Index(TypedDict):
    """The JSON that ends a container, or a folder's manifest.json."""

    tensors: list[ListedTensor]
    architecture: NotRequired[str]
    config: NotRequired[dict[str, float]]
    tensorbit: NotRequired[str]  # a sha256 in hex, then the base64 of the `Extension` that it is the hash of


class ExtensionTensor(TypedDict, total=False):
    """What the original's index cannot say of a tensor."""

    shape: Sequence[int]
    transposed: bool
    sha256: str
    # TB01 has no integer types, so such a tensor is held here, in base64.
    dtype: str
    data: str


class Extension(TypedDict):
    """What we add to the index, and the original ignores."""

    tensors: dict[str, ExtensionTensor]
    files: dict[str, str]  # in base64
    provenance: dict[str, object]


class Place(NamedTuple):
    """The file that holds a tensor, and the offsets of its header, its weights, its masks and its end."""

    path: Path
    start: int
    weights: int
    masks: int
    end: int


def mask_width(m: int) -> int:
    """The bytes that the mask of a group of `m` weights takes."""
    if m <= 8:
        return 1
    return 2 if m <= 16 else 4


def mask_bits(kept: np.ndarray) -> np.ndarray:
    """Turn booleans [groups, m] into one integer for each group, with the first weight in the lowest bit."""
    return kept @ (1 << np.arange(kept.shape[1]))


def file_name(tensor: str) -> str:
    return tensor.replace("/", "_").replace("\\", "_") + ".tb"


class Original(Store):
    """A lone tensor, a container, or a folder of lone tensors, in the original Tensorbit's format."""

    def __init__(self, path: Path, lone: bool = False) -> None:
        """With `lone`, a file that is laid out as one tensor is read as that, even if its suffix is .tbm."""
        super().__init__(path, "TB01")
        self.places: dict[str, Place] = {}
        self.checksums: dict[str, str] = {}
        self._integers: dict[str, np.ndarray] = {}
        try:
            if path.is_dir():
                self._open_folder()
            elif self._is_one_tensor(lone):
                self._add_tensor_file(path.stem, path, None)
            else:
                self._open_container()
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # the JSON is not of the types above
            raise self.damaged("its index is malformed") from error
        self._add_notes()

    def _is_one_tensor(self, lone: bool) -> bool:
        if self.path.suffix == ".tb":
            return True
        if self.path.suffix == ".tbm" and not lone:
            return False
        # A lone tensor ends with its masks, and a container with its index.
        header = _read_header(self.path, 0)
        return header.masks_offset + header.mask_bytes == self.path.stat().st_size

    def _open_container(self) -> None:
        index, index_offset = self._read_index(self.path)
        for listed in index["tensors"]:
            self._add_tensor(listed["name"], self.path, listed["offset"], index_offset, listed)
        if sum(place.end - place.start for place in self.places.values()) > index_offset:
            raise self.damaged("its tensors overlap")
        self._read_metadata(index)

    def _open_folder(self) -> None:
        index = self._folder_index()
        unlisted = {file.name for file in self.path.glob("*.tb")}
        for listed in index["tensors"]:
            name = listed.get("file") or file_name(listed["name"])
            if not is_file_name(name) or name not in unlisted:
                raise self.damaged(f"it has no file {name!r} for the tensor {listed['name']!r}")
            unlisted.remove(name)
            self._add_tensor_file(listed["name"], self.path / name, listed)
        if EXTENSION not in index:  # beside an index of ours, other files are left from something else
            for name in sorted(unlisted):
                self._add_tensor_file(name.removesuffix(".tb"), self.path / name, None)
        self._read_metadata(index)

    def _folder_index(self) -> Index:
        manifest = self.path / "manifest.json"
        if manifest.is_file():
            if manifest.stat().st_size > MAX_INDEX:
                raise self.damaged("its manifest is above the limit of 256 MiB")
            return cast(Index, parse_object(manifest.read_bytes(), str(manifest)))
        if (self.path / "model.tbm").is_file():
            index, _ = self._read_index(self.path / "model.tbm")
            return index
        return Index(tensors=[])

    def _read_index(self, path: Path) -> tuple[Index, int]:
        """Read a container's index, and give its offset."""
        index_end = path.stat().st_size - LENGTH_BYTES
        with path.open("rb") as file:
            file.seek(max(0, index_end))
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            if not 0 < length <= min(MAX_INDEX, index_end):
                raise self.damaged("it is cut short, or its index is above the limit of 256 MiB")
            offset = index_end - length
            file.seek(offset)
            return cast(Index, parse_object(file.read(length), f"The index of {path}")), offset

    def _add_tensor_file(self, name: str, path: Path, listed: ListedTensor | None) -> None:
        self._add_tensor(name, path, 0, path.stat().st_size, listed)

    def _add_tensor(self, name: str, path: Path, start: int, limit: int, listed: ListedTensor | None) -> None:
        """Add the tensor whose header is at `start`. It must end by `limit`."""
        if not is_name(name) or name in self.entries or not is_count(start) or start + HEADER_BYTES > limit:
            raise self.damaged(f"{name!r} is misnamed, doubled or outside the file")
        header = _read_header(path, start)
        if not header.is_valid:
            raise self.damaged(f"the header of {name} has a wrong magic, version, precision or pattern")
        dtype = PRECISIONS[header.precision]
        weights = start + header.weights_offset
        weights_end = weights + header.weight_count * itemsize(dtype)
        masks = start + header.masks_offset if header.mask_bytes else weights_end
        end = masks + header.mask_bytes
        if header.weights_offset < HEADER_BYTES or masks < weights_end or end > limit:
            raise self.damaged(f"{name} is cut short")
        if listed is None:
            shape: tuple[int, ...] = (header.weight_count,)
            self.flat.add(name)
        else:
            shape = self._listed_shape(name, listed, header)
        pattern = Pattern(header.n, header.m) if header.n < header.m else None
        self.entries[name] = Entry(shape, dtype, pattern)
        self.places[name] = Place(path, start, weights, masks, end)

    def _listed_shape(self, name: str, listed: ListedTensor, header: Header) -> tuple[int, ...]:
        """Give the shape that the index states, once the index is seen to agree with the header."""
        shape = listed["shape"]
        if is_shape(shape) and len(shape) == 2 and shape[1] <= 1:  # the original lists a vector as one column
            shape = shape[:1]
        in_header = {"dtype": PRECISIONS[header.precision], "nm_n": header.n, "nm_m": header.m}
        agrees = all(listed.get(key, value) == value for key, value in in_header.items())
        if not is_shape(shape) or math.prod(shape) != header.weight_count or not agrees:
            raise self.damaged(f"the index and the header of {name} disagree")
        return tuple(shape)

    def _read_metadata(self, index: Index) -> None:
        if EXTENSION in index:
            self._read_extension(index[EXTENSION])
            return
        if "architecture" in index:  # `num_layers` holds the number of tensors, so it is dropped
            config = {key: value for key, value in index.get("config", {}).items() if key != "num_layers"}
            self.provenance = {"original": {"architecture": str(index["architecture"]), **config}}
        if all(len(entry.shape) == 1 for entry in self.entries.values()):
            self.flat = set(self.entries)

    def _read_extension(self, text: str) -> None:
        payload = base64.b64decode(text[SHA256_DIGITS:], validate=True)
        if hashlib.sha256(payload).hexdigest() != text[:SHA256_DIGITS]:
            raise self.damaged("the checksum of its config, tokenizer and provenance is wrong")
        extension = cast(Extension, parse_object(payload, f"The index of {self.path}"))
        self.provenance = dict(extension["provenance"])
        for name, data in extension["files"].items():
            if not is_carried_name(name):
                raise self.damaged(f"the embedded file {name!r} has an unsafe name")
            self.add_file(name, base64.b64decode(data))
        if stray := self.entries.keys() - extension["tensors"].keys():
            raise self.damaged(f"its index misnames {min(stray)!r}")
        for name, extra in extension["tensors"].items():
            self._extend_tensor(name, extra)

    def _extend_tensor(self, name: str, extra: ExtensionTensor) -> None:
        if not (is_name(name) and is_shape(extra["shape"])):
            raise self.damaged(f"the entry of {name!r} is malformed")
        shape = tuple(extra["shape"])
        if "data" in extra:
            values = np.frombuffer(bytearray(base64.b64decode(extra["data"])), DTYPES[extra["dtype"]].numpy)
            self._integers[name] = values.reshape(shape)
            self.entries[name] = Entry(shape, extra["dtype"])
            return
        if math.prod(shape) != self.entries[name].count or (len(shape) < 2 and extra["transposed"]):
            raise self.damaged(f"the shape of {name} does not fit its weights")
        self.entries[name] = replace(self.entries[name], shape=shape, transposed=bool(extra["transposed"]))
        self.checksums[name] = extra["sha256"]

    def _add_notes(self) -> None:
        pruned = [name for name, entry in self.entries.items() if entry.pattern]
        if ruined := [name for name in pruned if "norm" in name or "embed" in name]:
            self.notes.append(f"{self.path} has pruned norms or embeddings ({ruined[0]}), which ruins a model.")
        if truncated := [name for name in pruned if self.masks(name) is None]:
            self.notes.append(f"The masks in {self.path} are truncated ({truncated[0]}); its weights are whole.")

    def keep_mapped(self) -> None:
        if self.path.is_file():
            super().keep_mapped()

    def stored(self, name: str) -> np.ndarray:
        """Give the weights, flat and in the file's order."""
        entry = self.entries[name]
        place = self.places[name]
        return self.mapper(place.path, place.weights, entry.dense_bytes).view(DTYPES[entry.dtype].numpy)

    def read(self, name: str) -> np.ndarray:
        if name in self._integers:
            return self._integers[name]
        entry = self.entries[name]
        if entry.transposed:
            return entry.from_matrix(self.stored(name).reshape(entry.matrix))
        return self.stored(name).reshape(entry.shape)

    def masks(self, name: str) -> np.ndarray | None:
        """Give the mask of each whole group, or None if the file holds too few bytes for that."""
        entry = self.entries[name]
        place = self.places[name]
        assert entry.pattern is not None
        width = mask_width(entry.pattern.m)
        length = entry.count // entry.pattern.m * width
        if place.masks + length > place.end:
            return None
        return self.mapper(place.path, place.masks, length).view(f"<u{width}")

    def stored_bytes(self, name: str) -> int:
        if name in self.places:
            return self.places[name].end - self.places[name].start
        return self._integers[name].nbytes

    def check_bytes(self) -> None:
        for name, checksum in self.checksums.items():
            place = self.places[name]
            stored = self.mapper(place.path, place.start, place.end - place.start)
            if hashlib.sha256(stored.data).hexdigest() != checksum:
                raise self.damaged(f"the checksum of {name} is wrong")


def _read_header(path: Path, offset: int) -> Header:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(HEADER.size).ljust(HEADER.size)  # a file that is too short fails the later checks
    return Header(*HEADER.unpack(data))
