"""The training state in safetensors: a file for each process, in two slots that take turns."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tensorbit.compress.distill.process_group import Team


def _checksum(state: dict[str, Tensor], facts: str) -> str:
    total = zlib.crc32(facts.encode())
    for name in sorted(state):
        total = zlib.crc32(state[name].cpu().numpy().data, total)
    return str(total)


class Checkpoints:
    """A kill may leave only some processes' newest files, so the ones before them are kept."""

    def __init__(self, folder: Path, team: Team, identity: str) -> None:
        self.team, self.identity = team, identity
        self.paths = [folder / f"checkpoint-{slot}-{team.rank}.safetensors" for slot in "ab"]

    def save(self, state: dict[str, Tensor], facts: dict[str, Any]) -> Path:
        """`facts` hold the `step`. Returns the new file."""
        self.paths.reverse()
        path, text = self.paths[0], json.dumps({**facts, "identity": self.identity})
        temporary = path.with_name(f".{path.name}.tmp")
        save_file(state, temporary, {"facts": text, "checksum": _checksum(state, text)})
        return temporary.replace(path)

    def restore(self, state: dict[str, Tensor]) -> dict[str, Any]:
        """Fill `state` from the latest step that every process has whole. Returns its facts, or nothing."""
        found = {path: self._read(path) for path in self.paths}
        for path in sorted(self.paths, key=lambda path: (-min(self._steps(found[path])), path)):
            if len(steps := set(self._steps(found[path]))) == 1 and steps != {0}:
                facts, saved = found[path]
                with torch.no_grad():
                    for name, tensor in state.items():
                        tensor.copy_(saved[name])
                self.paths.sort(key=lambda other: other != path)
                return facts
        return {}

    def _steps(self, found: tuple[dict[str, Any], Any]) -> list[float]:
        return self.team.gather(found[0].get("step", 0))

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
            saved, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
            if metadata["checksum"] == _checksum(saved, metadata["facts"]):
                facts = json.loads(metadata["facts"])
                return (facts, saved) if facts.pop("identity") == self.identity else ({}, {})
        return {}, {}
