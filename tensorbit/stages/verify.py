"""Check a shard against its recipe and its source."""

from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.artifacts import read_json, write_json
from tensorbit.dtypes import bits
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.models.tokenizer import open_source
from tensorbit.progress import track


def verify(model: Path, parts: Path, verified: Path, recipe: dict[str, Any], shard: int) -> None:
    source = open_source(model)
    checked = {}
    for file in track(read_json(parts / "shard.json")["parts"], f"verify shard {shard}"):
        part = Container(parts / file)
        verify_store(part)
        pruned = {name for layer in part.provenance["layers"] if layer["pruned"] for name in layer["tensors"]}
        for name in part.entries:
            _compare(part, source, name, recipe["sparsity"] if name in pruned else None)
            checked[name] = {key: blob.sha256 for key, blob in part.blobs[name].items()}
    write_json(verified, checked)


def _compare(part: Store, source: Store, name: str, pattern: str | None) -> None:
    ours, theirs = part.entries[name], source.entries[name]
    if (ours.shape, ours.dtype, str(ours.pattern)) != (theirs.shape, theirs.dtype, str(pattern)):
        cause = "has the wrong shape, type or pattern"
    elif pattern is None and not np.array_equal(bits(part.read(name)), bits(source.read(name))):
        cause = "is not pruned, and yet differs from the source"
    else:
        return
    raise TensorbitError(f"{name} in {part.path} {cause}. Delete that file, and run again.")
