"""One lazy view of a model's tensors, whatever files hold them."""

import json
import math
import mmap
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.encodings import Encoded, Entry, encode
from tensorbit.errors import TensorbitError

MAX_INDEX = 256 << 20
MAX_RANK = 8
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

    @property
    def source_name(self) -> str:
        """Of the model that it was made from. Empty if that is unknown."""
        match self.provenance:
            case {"source": {"name": str(name)}}:
                return name
        return ""

    def read(self, name: str) -> np.ndarray:
        """The whole tensor, in its source's shape and dtype."""
        raise NotImplementedError

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """A range along the first dimension."""
        return self.read(name)[start:stop]

    def encoded(self, name: str) -> Encoded:
        """The tensor as a packed container holds it."""
        return encode(self.entries[name], self.read(name))

    def stored_bytes(self, name: str) -> int:
        return self.entries[name].dense_bytes

    def check_bytes(self) -> None:
        """Check whatever checksums the format has."""

    def keep_mapped(self) -> None:
        """Share one mapping between all reads, for a caller that holds every tensor at once."""

    def json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files; empty when it has none."""
        return parse_object(self.files[name](), f"{name} in {self.path}") if name in self.files else {}


def map_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """Part of a file, without a copy. Its pages leave this process's memory with the array."""
    if length == 0:
        return np.empty(0, np.uint8)
    start = offset - offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        # Private and writable, since torch takes no read-only arrays; nothing reaches the file.
        mapping = mmap.mmap(file.fileno(), offset - start + length, flags=mmap.MAP_PRIVATE | NO_RESERVE, offset=start)
    return np.frombuffer(mapping, np.uint8, length, offset - start)


class Mapper:
    """Maps each read apart, so that streaming holds one tensor at a time, or each file once."""

    def __init__(self) -> None:
        self.whole: dict[Path, np.ndarray] | None = None

    def __call__(self, path: Path, offset: int, length: int) -> np.ndarray:
        if self.whole is None:
            return map_bytes(path, offset, length)
        if path not in self.whole:
            self.whole[path] = map_bytes(path, 0, path.stat().st_size)
        return self.whole[path][offset : offset + length]


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict) or _too_deep(value):
        raise TensorbitError(f"{what} is damaged: it is not a JSON object of sane depth. Fetch it again.")
    return value


def _too_deep(value: Any, limit: int = 32) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def is_shape(value: Any) -> bool:
    if not (isinstance(value, list) and len(value) <= MAX_RANK and all(map(is_count, value))):
        return False
    return math.prod(max(extent, 1) for extent in value) < 1 << 56


def is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 1024 and value.isprintable()


def is_file_name(value: Any) -> bool:
    """A name that stays inside any folder that it is joined to."""
    return is_name(value) and value not in (".", "..") and not set(value) & set("/\\")


def require_tensors(missing: list[str], label: object) -> None:
    if missing:
        more = f" and {len(missing) - 12} more" if len(missing) > 12 else ""
        raise TensorbitError(
            f"{label} is incomplete: it lacks {', '.join(missing[:12])}{more}. Fetch or merge all of its parts."
        )


def require_blocks(names: Iterable[str], prefix: str, count: int, label: object) -> None:
    """A config with too few blocks would run, and leave the others out."""
    for name in names:
        index = name.removeprefix(f"{prefix}.").partition(".")[0]
        if index.isdigit() and int(index) >= count:
            raise TensorbitError(
                f"{label} holds {name}, but its config gives only {count} blocks. Use these weights' own config."
            )
