"""One lazy view of a model's tensors, whatever files hold them."""

import json
import math
import mmap
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from tensorbit.encodings import Encoded, Entry, encode
from tensorbit.errors import TensorbitError

MAX_INDEX = 256 << 20  # bytes
MAX_RANK = 8
MAX_JSON_DEPTH = 32
MAX_NAMES_SHOWN = 12
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE: a file may exceed memory


@dataclass
class Store:
    """Tensors by name, with the config and tokenizer files and the provenance that came with them."""

    path: Path
    format: str
    entries: dict[str, Entry] = field(default_factory=dict)
    files: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    flat: set[str] = field(default_factory=set)  # tensors whose shape the file does not give
    notes: list[str] = field(default_factory=list)  # what a user should know about this file
    is_export: bool = False  # whether it is read back from another runtime's file, so that ours has no part in it
    mapper: "Mapper" = field(default_factory=lambda: Mapper())

    @property
    def source_name(self) -> str:
        """The name of the model that this one was made from, or an empty string if that is unknown."""
        match self.provenance:
            case {"source": {"name": str(name)}}:
                return name
        return ""

    def read(self, name: str) -> np.ndarray:
        """Read the whole tensor, in its source's shape and dtype."""
        raise NotImplementedError

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """Read a range along the first dimension."""
        return self.read(name)[start:stop]

    def encoded(self, name: str) -> Encoded:
        """Give the tensor as a packed container holds it."""
        return encode(self.entries[name], self.read(name))

    def stored_bytes(self, name: str) -> int:
        return self.entries[name].dense_bytes

    def check_bytes(self) -> None:
        """Check whatever checksums the format has."""

    @property
    def has_superblocks(self) -> bool:
        return any(entry.number_format.has_superblocks for entry in self.entries.values() if entry.number_format)

    @property
    def is_decoded(self) -> bool:
        """Whether it has formats for another runtime, which ours decodes and then has no more use for."""
        return any(entry.number_format.is_decoded for entry in self.entries.values() if entry.number_format)

    def keep_mapped(self) -> None:
        """Share one mapping between all reads, for a caller that holds every tensor at once."""
        if self.mapper.copies or not self.is_decoded:
            self.mapper.keep_whole_files()

    def json(self, name: str) -> dict[str, Any]:
        """Parse one of the model's JSON files. One that it lacks is taken as empty."""
        if name not in self.files:
            return {}
        return parse_object(self.files[name](), f"{name} in {self.path}")

    def add_file(self, name: str, data: bytes) -> None:
        """Attach a file that is held in memory."""
        self.files[name] = lambda: data

    def damaged(self, cause: str) -> TensorbitError:
        return TensorbitError(f"{self.path} is damaged: {cause}. Copy or build it again.")


def map_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """Map part of a file, without a copy. Its pages leave this process's memory with the array."""
    if length == 0:
        return np.empty(0, np.uint8)
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        # Private and writable, since torch takes no read-only arrays; nothing reaches the file.
        mapping = mmap.mmap(file.fileno(), offset - start + length, flags=mmap.MAP_PRIVATE | NO_RESERVE, offset=start)
    return np.frombuffer(mapping, np.uint8, length, offset - start)


def copy_bytes(path: Path) -> np.ndarray:
    """Read a whole file into memory that is aligned as a mapping is."""
    memory = mmap.mmap(-1, path.stat().st_size, mmap.MAP_PRIVATE)
    with path.open("rb") as file:
        file.readinto(memory)
    return np.frombuffer(memory, np.uint8)


class Mapper:
    """Maps each read separately, so that streaming holds one tensor at a time, until it is told to keep whole files."""

    def __init__(self) -> None:
        self.whole_files: dict[Path, np.ndarray] = {}
        self.copies = False  # whether those are copied. Reading a mapped file that was cut short kills the process.
        self._keeps_whole_files = False

    def keep_whole_files(self) -> None:
        self._keeps_whole_files = True

    def __call__(self, path: Path, offset: int, length: int) -> np.ndarray:
        if not self._keeps_whole_files:
            return map_bytes(path, offset, length)
        if path not in self.whole_files:
            self.whole_files[path] = copy_bytes(path) if self.copies else map_bytes(path, 0, path.stat().st_size)
        return self.whole_files[path][offset : offset + length]


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object from a file that may be damaged or hostile. An error calls it `what`."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict) or _is_too_deep(value):
        raise TensorbitError(f"{what} is damaged: it is not a JSON object of sane depth. Fetch it again.")
    return value


def _is_too_deep(value: dict | list) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        next_level: list[dict | list] = []
        for parent in level:
            children = parent.values() if isinstance(parent, dict) else parent
            next_level.extend(child for child in children if isinstance(child, dict | list))
        level = next_level
    return bool(level)


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 62


def is_shape(value: object) -> TypeGuard[list[int]]:
    if not (isinstance(value, list) and len(value) <= MAX_RANK and all(map(is_count, value))):
        return False
    return math.prod(max(extent, 1) for extent in value) < 1 << 56


def is_name(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and 0 < len(value) <= 1024 and value.isprintable()


def is_file_name(value: object) -> bool:
    """Whether a name stays inside any folder that it is joined to."""
    return is_name(value) and value not in (".", "..") and not set(value) & set("/\\")


def require_tensors(missing: list[str], label: object) -> None:
    if not missing:
        return
    names = ", ".join(missing[:MAX_NAMES_SHOWN])
    if len(missing) > MAX_NAMES_SHOWN:
        names += f" and {len(missing) - MAX_NAMES_SHOWN} more"
    raise TensorbitError(f"{label} is incomplete: it lacks {names}. Fetch or merge all of its parts.")


def require_blocks(names: Iterable[str], prefix: str, count: int, label: object) -> None:
    """Refuse a config with too few blocks, which would run and leave the others out."""
    for name in names:
        index = name.removeprefix(f"{prefix}.").partition(".")[0]
        if index.isdigit() and int(index) >= count:
            raise TensorbitError(
                f"{label} holds {name}, but its config gives only {count} blocks. Use these weights' own config."
            )
