"""The training state in safetensors: a file for each process, in two slots that take turns."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.records import Record

LossCurve = list[tuple[int, float | None]]  # tokens trained on, and the held-out loss then; None if it is not finite


class CheckpointFacts(Record):
    step: int  # how many are done
    curve: LossCurve
    identity: str  # a digest of the run's settings and text


class _Checkpoint(NamedTuple):
    facts: CheckpointFacts
    state: dict[str, Tensor]


def _checksum(state: dict[str, Tensor], facts_json: str) -> str:
    total = zlib.crc32(facts_json.encode())
    for name in sorted(state):
        total = zlib.crc32(state[name].cpu().numpy().data, total)
    return str(total)


class Checkpoints:
    """One run's checkpoints. A kill may leave only some processes' newest files, so the ones before them are kept."""

    def __init__(self, folder: Path, group: ProcessGroup, identity: str) -> None:
        self.group = group
        self.identity = identity
        self.paths = [folder / f"checkpoint-{slot}-{group.rank}.safetensors" for slot in "ab"]  # the newer one first

    def save(self, state: dict[str, Tensor], step: int, curve: LossCurve) -> Path:
        """Replace the older file, and return its path."""
        self.paths.reverse()
        path = self.paths[0]
        facts_json = json.dumps(CheckpointFacts(step=step, curve=curve, identity=self.identity).as_json())
        temporary = path.with_name(f".{path.name}.tmp")
        save_file(state, temporary, {"facts": facts_json, "checksum": _checksum(state, facts_json)})
        return temporary.replace(path)

    def restore(self, state: dict[str, Tensor]) -> CheckpointFacts | None:
        """Fill `state` from the latest step that every process has whole, if there is one."""
        usable = {}
        for path in self.paths:
            checkpoint = self._read(path)
            steps = self.group.gather(checkpoint.facts.step if checkpoint else 0)
            if checkpoint and len(set(steps)) == 1:
                usable[path] = checkpoint
        if not usable:
            return None
        latest = max(usable, key=lambda path: usable[path].facts.step)
        with torch.no_grad():
            for name, tensor in state.items():
                tensor.copy_(usable[latest].state[name])
        if latest != self.paths[0]:
            self.paths.reverse()
        return usable[latest].facts

    def _read(self, path: Path) -> _Checkpoint | None:
        """Return None for a file that is missing, damaged or of another run."""
        try:
            with safe_open(path, "pt") as file:
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                facts_json = file.metadata()["facts"]
                checksum = file.metadata()["checksum"]
        except (OSError, SafetensorError, KeyError, TypeError):
            return None
        if checksum != _checksum(state, facts_json):
            return None
        facts = CheckpointFacts.model_validate_json(facts_json)
        return _Checkpoint(facts, state) if facts.identity == self.identity else None
