"""Check a distilled model against the one that it started from."""

from pathlib import Path

from tensorbit.artifacts import read_json, write_json
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.verify import verify_store


def verify_distilled(container: Path, start: Path, layers: Path, verified: Path) -> None:
    """Only compressed layers, norms and biases may differ, and those only in their values."""
    ours, theirs = Container(container), Container(start)
    verify_store(ours)
    if ours.entries != theirs.entries or any(ours.files[name]() != read() for name, read in theirs.files.items()):
        raise TensorbitError(f"{container} has other tensors or files than {start}. Delete it, and run again.")
    names = {name for layer in read_json(layers) if layer["pruned"] or "bits" in layer for name in layer["tensors"]}
    for name, entry in ours.entries.items():
        trained = name in names or len(entry.shape) == 1
        if not trained and ours.hashes(name) != theirs.hashes(name):
            raise TensorbitError(f"{name} in {container} changed, and is not trained. Delete that file, and run again.")
    write_json(verified, {name: ours.hashes(name) for name in ours.entries})
