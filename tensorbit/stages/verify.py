"""Check a shard against its recipe and its source."""

from pathlib import Path

import numpy as np

from tensorbit.artifacts import write_json
from tensorbit.dtypes import bits
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.pipeline.task import Task
from tensorbit.progress import track


def run(task: Task) -> list[Path]:
    source, shard = task.source(), task.record("shard", "shard.json")
    checked = {}
    for file in track(shard["parts"], f"verify shard {task.settings['shard']}"):
        part = Container(task.input("shard") / file)
        verify_store(part)
        pruned = {name for layer in part.provenance["layers"] if layer["pruned"] for name in layer["tensors"]}
        for name in part.entries:
            _compare(part, source, name, task.settings["recipe"]["sparsity"] if name in pruned else None)
            checked[name] = {key: blob.sha256 for key, blob in part.blobs[name].items()}
    write_json(task.out / "verified.json", checked)
    return [task.out / "verified.json"]


def _compare(part: Store, source: Store, name: str, pattern: str | None) -> None:
    ours, theirs = part.entries[name], source.entries[name]
    if (ours.shape, ours.dtype, str(ours.pattern)) != (theirs.shape, theirs.dtype, str(pattern)):
        cause = "has the wrong shape, type or pattern"
    elif pattern is None and not np.array_equal(bits(part.read(name)), bits(source.read(name))):
        cause = "is not pruned, and yet differs from the source"
    else:
        return
    raise TensorbitError(f"{name} in {part.path} {cause}. Delete that file, and run again.")
