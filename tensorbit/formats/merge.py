"""Join the parts of one pruned model into a packed container."""

from collections.abc import Sequence
from pathlib import Path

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
PART_KEYS = ("part", "layers", "plan")  # of a part's provenance, which say nothing of the whole model


class Joined(Store):
    """Parts seen as one model. Building it refuses parts that do not belong together."""

    def __init__(self, parts: Sequence[Store]) -> None:
        super().__init__(parts[0].path, "parts")
        self.parts = parts
        self.owners: dict[str, Store] = {}
        _require_one_model(parts)
        _require_one_plan(parts)
        for part in parts:
            for name, entry in part.entries.items():
                if name in self.owners:
                    raise TensorbitError(
                        f"{name} is in both {self.owners[name].path} and {part.path}. Give each part once."
                    )
                self.owners[name] = part
                self.entries[name] = entry
            self.files |= part.files
            self.flat |= part.flat
        _require_every_part(parts)
        for part in reversed(parts):
            self.provenance |= {key: value for key, value in part.provenance.items() if key not in PART_KEYS}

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


def _facts(part: Store) -> dict[str, object]:
    """What must be the same in all parts. One that does not say where it comes from is known by its tensors."""
    facts: dict[str, object] = {key: part.provenance.get(key) for key in ("source", "original", "recipe")}
    if facts["source"] and facts["recipe"]:
        return facts
    hidden_sizes = set()
    patterns = set()
    for name, entry in part.entries.items():
        if name.endswith(HIDDEN_WIDE) and len(entry.shape) == 2:
            hidden_sizes.add(entry.shape[-1])
        if entry.pattern:
            patterns.add(str(entry.pattern))
    if hidden_sizes:
        facts["hidden size"] = sorted(hidden_sizes)
    if patterns:
        facts["sparsity"] = sorted(patterns)
    return facts


def _describe(value: object, beside: object) -> str:
    """Of settings, only those that differ from the ones `beside` them."""
    if isinstance(value, dict) and "files" in value:  # a source
        return f"{value.get('name')} at {str(value.get('revision') or digest(value['files']))[:12]}"
    if isinstance(value, dict) and isinstance(beside, dict):
        differing = sorted(key for key in {*value, *beside} if value.get(key) != beside.get(key))
        return str({key: value.get(key) for key in differing})
    return "none" if value is None else str(value)


def _require_one_model(parts: Sequence[Store]) -> None:
    first_seen: dict[str, tuple[Store, object]] = {}
    for part in parts:
        for key, value in _facts(part).items():
            earlier, expected = first_seen.setdefault(key, (part, value))
            if value != expected:
                kind = "recipes" if key in ("recipe", "sparsity") else "models"
                raise TensorbitError(
                    f"These are parts of different {kind}: {earlier.path} has {key} {_describe(expected, value)}, "
                    f"and {part.path} has {_describe(value, expected)}. Prune all parts from one model with one recipe."
                )


def _require_one_plan(parts: Sequence[Store]) -> None:
    """Parts from a release without plans name none."""
    by_plan = {str(part.provenance["plan"]): part for part in parts if "plan" in part.provenance}
    if len(by_plan) > 1:
        (plan, part), (other_plan, other), *_ = by_plan.items()
        raise TensorbitError(
            f"These are parts of different plans: {part.path} has plan {plan}, and {other.path} has {other_plan}. "
            "Their settings agree, but what was measured gave some tensor another pattern or other bits, as can "
            "happen on another processor. Prune all parts on one machine."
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
        given = ", ".join(str(part.path) for part in parts[:4])
        if len(parts) > 4:
            given += ", ..."
        raise TensorbitError(f"Part {', '.join(missing[:12])} of {total} is missing from {given}. Give every part.")
