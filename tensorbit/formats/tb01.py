"""Read the original Tensorbit's `.tb` files, containers and folders (docs/tb01.md)."""

import base64
import hashlib
import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorbit.dtypes import DTYPES, itemsize
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import is_carried_name
from tensorbit.formats.store import MAX_INDEX, Mapper, Store, is_count, is_file_name, is_name, is_shape, parse_object
from tensorbit.pattern import MAX_M, Pattern

MAGIC = b"TB01"
HEADER = struct.Struct("<4sIIIQQQQB")  # magic, version, n, m, weights, mask bytes, two offsets, precision
HEADER_BYTES = 4096
PRECISIONS = ("fp32", "fp16", "bf16", "fp64")
EXTENSION = "tensorbit"  # our key in the index: a sha256 in hex, then the base64 of a JSON object


class Place(NamedTuple):
    path: Path
    start: int
    weights: int
    masks: int
    end: int


def mask_width(m: int) -> int:
    return 1 if m <= 8 else 2 if m <= 16 else 4


def file_name(tensor: str) -> str:
    return tensor.replace("/", "_").replace("\\", "_") + ".tb"


class Original(Store):
    def __init__(self, path: Path, lone: bool = False) -> None:
        """`lone` takes a file that is one tensor for that, whatever its suffix."""
        super().__init__(path, "TB01")
        self.places: dict[str, Place] = {}
        self.checksums: dict[str, str] = {}
        self._integers: dict[str, np.ndarray] = {}
        self._map = Mapper()
        try:
            self._open_folder() if path.is_dir() else self._open_file(lone)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.damaged("its index is malformed") from error
        self._add_notes()

    def damaged(self, cause: str) -> TensorbitError:
        return TensorbitError(f"{self.path} is damaged: {cause}. Copy or build it again.")

    def _open_file(self, lone: bool) -> None:
        size = self.path.stat().st_size
        with self.path.open("rb") as file:  # a lone tensor ends with its masks, a container with its index
            fields = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
        if self.path.suffix == ".tb" or ((lone or self.path.suffix != ".tbm") and fields[5] + fields[7] == size):
            self._add(self.path.stem, self.path, 0, size, None)
            return
        index, end = self._read_index(self.path)
        for spec in index["tensors"]:
            self._add(spec["name"], self.path, spec["offset"], end, spec)
        if sum(place.end - place.start for place in self.places.values()) > end:
            raise self.damaged("its tensors overlap")
        self._adopt(index)

    def _open_folder(self) -> None:
        index: dict[str, Any] = {"tensors": []}
        if (manifest := self.path / "manifest.json").is_file():
            if manifest.stat().st_size > MAX_INDEX:
                raise self.damaged("its manifest is above the limit of 256 MiB")
            index = parse_object(manifest.read_bytes(), str(manifest))
        elif (self.path / "model.tbm").is_file():
            index = self._read_index(self.path / "model.tbm")[0]
        unlisted = {file.name for file in self.path.glob("*.tb")}
        for spec in index["tensors"]:
            name = spec.get("file") or file_name(spec["name"])
            if not is_file_name(name) or name not in unlisted:
                raise self.damaged(f"it has no file {name!r} for the tensor {spec['name']!r}")
            unlisted.remove(name)
            self._add(spec["name"], self.path / name, 0, (self.path / name).stat().st_size, spec)
        if EXTENSION not in index:  # beside an index of ours, other files are left from something else
            for name in sorted(unlisted):
                self._add(name.removesuffix(".tb"), self.path / name, 0, (self.path / name).stat().st_size, None)
        self._adopt(index)

    def _read_index(self, path: Path) -> tuple[dict[str, Any], int]:
        size = path.stat().st_size
        with path.open("rb") as file:
            file.seek(max(0, size - 4))
            length = int.from_bytes(file.read(4), "little")
            if not 0 < length <= min(MAX_INDEX, size - 4):
                raise self.damaged("it is cut short, or its index is above the limit of 256 MiB")
            file.seek(size - 4 - length)
            return parse_object(file.read(length), f"The index of {path}"), size - 4 - length

    def _add(self, name: str, path: Path, start: int, limit: int, spec: dict[str, Any] | None) -> None:
        if not is_name(name) or name in self.entries or not is_count(start) or start + HEADER_BYTES > limit:
            raise self.damaged(f"{name!r} is misnamed, doubled or outside the file")
        with path.open("rb") as file:
            file.seek(start)
            magic, version, n, m, count, mask_bytes, weights, masks, precision = HEADER.unpack(file.read(HEADER.size))
        if magic != MAGIC or version != 1 or precision >= len(PRECISIONS) or not (n == m == 0 or 0 < n <= m <= MAX_M):
            raise self.damaged(f"the header of {name} has a wrong magic, version, precision or pattern")
        dtype = PRECISIONS[precision]
        stop = weights + count * itemsize(dtype)
        end = masks + mask_bytes if mask_bytes else stop
        if weights < HEADER_BYTES or (mask_bytes and masks < stop) or start + end > limit:
            raise self.damaged(f"{name} is cut short")
        shape = [count] if spec is None else spec["shape"]
        if is_shape(shape) and len(shape) == 2 and shape[1] <= 1:
            shape = shape[:1]
        stated = spec is None or (spec.get("dtype", dtype), spec.get("nm_n", n), spec.get("nm_m", m)) == (dtype, n, m)
        if not is_shape(shape) or math.prod(shape) != count or not stated:
            raise self.damaged(f"the index and the header of {name} disagree")
        self.entries[name] = Entry(tuple(shape), dtype, Pattern(n, m) if n < m else None)
        self.places[name] = Place(path, start, start + weights, start + (masks if mask_bytes else stop), start + end)
        if spec is None:
            self.flat.add(name)

    def _adopt(self, index: dict[str, Any]) -> None:
        if EXTENSION in index:
            self._extend(index[EXTENSION])
            return
        if "architecture" in index:  # `num_layers` holds the number of tensors, so it is dropped
            config = {key: value for key, value in index.get("config", {}).items() if key != "num_layers"}
            self.provenance = {"original": {"architecture": str(index["architecture"]), **config}}
        if all(len(entry.shape) == 1 for entry in self.entries.values()):
            self.flat = set(self.entries)

    def _extend(self, text: str) -> None:
        payload = base64.b64decode(text[64:], validate=True)
        if hashlib.sha256(payload).hexdigest() != text[:64]:
            raise self.damaged("the checksum of its config, tokenizer and provenance is wrong")
        extension = parse_object(payload, f"The index of {self.path}")
        self.provenance = dict(extension["provenance"])
        for name, data in extension["files"].items():
            if not is_carried_name(name):
                raise self.damaged(f"the embedded file {name!r} has an unsafe name")
            self.files[name] = base64.b64decode(data).__bytes__
        if stray := self.entries.keys() - extension["tensors"].keys():
            raise self.damaged(f"its index misnames {min(stray)!r}")
        for name, spec in extension["tensors"].items():
            if not (is_name(name) and is_shape(spec["shape"])):
                raise self.damaged(f"the entry of {name!r} is malformed")
            shape = tuple(spec["shape"])
            if "data" in spec:
                values = np.frombuffer(bytearray(base64.b64decode(spec["data"])), DTYPES[spec["dtype"]].numpy)
                self.entries[name], self._integers[name] = Entry(shape, spec["dtype"]), values.reshape(shape)
            elif math.prod(shape) == self.entries[name].count and (len(shape) >= 2 or not spec["transposed"]):
                self.entries[name] = replace(self.entries[name], shape=shape, transposed=bool(spec["transposed"]))
                self.checksums[name] = spec["sha256"]
            else:
                raise self.damaged(f"the shape of {name} does not fit its weights")

    def _add_notes(self) -> None:
        pruned = [name for name, entry in self.entries.items() if entry.pattern]
        if ruined := [name for name in pruned if "norm" in name or "embed" in name]:
            self.notes.append(f"{self.path} has pruned norms or embeddings ({ruined[0]}), which ruins a model.")
        if truncated := [name for name in pruned if self.masks(name) is None]:
            self.notes.append(f"The masks in {self.path} are truncated ({truncated[0]}); its weights are whole.")

    def keep_mapped(self) -> None:
        self._map.whole = {} if self.path.is_file() else None

    def stored(self, name: str) -> np.ndarray:
        """The weights in the file's order."""
        entry, place = self.entries[name], self.places[name]
        return self._map(place.path, place.weights, entry.dense_bytes).view(DTYPES[entry.dtype].numpy)

    def read(self, name: str) -> np.ndarray:
        if name in self._integers:
            return self._integers[name]
        entry, values = self.entries[name], self.stored(name)
        return entry.from_matrix(values.reshape(entry.matrix)) if entry.transposed else values.reshape(entry.shape)

    def masks(self, name: str) -> np.ndarray | None:
        """One for each whole group; None where the file holds too few bytes for that."""
        entry, place = self.entries[name], self.places[name]
        assert entry.pattern is not None
        width = mask_width(entry.pattern.m)
        length = entry.count // entry.pattern.m * width
        return (
            self._map(place.path, place.masks, length).view(f"<u{width}") if place.masks + length <= place.end else None
        )

    def stored_bytes(self, name: str) -> int:
        return self.places[name].end - self.places[name].start if name in self.places else self._integers[name].nbytes

    def check_bytes(self) -> None:
        for name, checksum in self.checksums.items():
            place = self.places[name]
            if hashlib.sha256(self._map(place.path, place.start, place.end - place.start).data).hexdigest() != checksum:
                raise self.damaged(f"the checksum of {name} is wrong")
