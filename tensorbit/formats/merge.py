"""Join the parts of one pruned model into a packed container."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.artifacts import digest
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.overwriting import require_apart
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.formats.writer import write_container

# Matrices whose input is the hidden state: all that tells two of the original's models apart.
HIDDEN_WIDE = tuple(f"{name}.weight" for name in ("embed_tokens", "lm_head", "q_proj", "gate_proj", "up_proj"))


class Joined(Store):
    """Parts seen as one model. Building it refuses parts that do not belong together."""

    def __init__(self, parts: Sequence[Store]) -> None:
        super().__init__(parts[0].path, "parts")
        self.parts = parts
        self.owners: dict[str, Store] = {}
        _require_one_model(parts)
        for part in parts:
            for name, entry in part.entries.items():
                if name in self.owners:
                    raise TensorbitError(
                        f"{name} is in both {self.owners[name].path} and {part.path}. Give each part once."
                    )
                self.owners[name], self.entries[name] = part, entry
            self.files |= part.files
            self.flat |= part.flat
        _require_every_part(parts)
        known = {key: value for part in reversed(parts) for key, value in part.provenance.items()}
        self.provenance = {key: value for key, value in known.items() if key not in ("part", "layers")}

    def read(self, name: str) -> np.ndarray:
        return self.owners[name].read(name).reshape(self.entries[name].shape)

    def write(self, path: Path) -> None:
        require_apart(path, self.parts)
        for part in self.parts:
            if not isinstance(part, Container):
                verify_store(part)
        with write_container(path, self.provenance) as writer:
            for name, part in sorted(self.owners.items()):
                part.entries[name] = self.entries[name]  # with any shape that a config has restored
                writer.copy(part, name)
            for name, read in sorted(self.files.items()):
                writer.add_file(name, read())


def _identity(part: Store) -> dict[str, Any]:
    widths = {e.shape[-1] for name, e in part.entries.items() if name.endswith(HIDDEN_WIDE) and len(e.shape) == 2}
    patterns = {str(entry.pattern) for entry in part.entries.values() if entry.pattern}
    if "recipe" in part.provenance and part.provenance.get("source"):
        widths = set()
    return {"hidden size": sorted(widths), "sparsity": sorted(patterns)}


def _describe(value: Any) -> str:
    if isinstance(value, Mapping) and "files" in value:
        return f"{value.get('name')} at {str(value.get('revision') or digest(value['files']))[:12]}"
    return "none" if value is None else str(value)


def _require_one_model(parts: Sequence[Store]) -> None:
    seen: dict[str, tuple[Store, Any]] = {}
    for part in parts:
        facts = {key: part.provenance.get(key) for key in ("source", "original", "recipe")}
        for key, value in (facts | {key: value for key, value in _identity(part).items() if value}).items():
            other, theirs = seen.setdefault(key, (part, value))
            if theirs == value:
                continue
            if key != "source" and isinstance(value, dict) and isinstance(theirs, dict):
                keys = sorted(name for name in {*value, *theirs} if value.get(name) != theirs.get(name))
                value, theirs = ({name: side.get(name) for name in keys} for side in (value, theirs))
            raise TensorbitError(
                f"These are parts of different {'recipes' if key in ('recipe', 'sparsity') else 'models'}: "
                f"{other.path} has {key} {_describe(theirs)}, and {part.path} has {_describe(value)}. "
                "Prune all parts from one model with one recipe."
            )


def _require_every_part(parts: Sequence[Store]) -> None:
    seen: dict[int, Store] = {}
    total = 0
    for part in parts:
        match part.provenance.get("part"):
            case [int(index), int(count)] if 0 < index <= count < 1 << 20:
                if seen.setdefault(index, part) is not part:
                    raise TensorbitError(f"{seen[index].path} and {part.path} are both part {index}. Give it once.")
                total = max(total, count)
    if missing := [str(index) for index in range(1, total + 1) if index not in seen]:
        given = ", ".join(str(part.path) for part in parts[:4]) + ", ..." * (len(parts) > 4)
        raise TensorbitError(f"Part {', '.join(missing[:12])} of {total} is missing from {given}. Give every part.")
