"""Check a shard against its recipe and its source."""

from pathlib import Path
from typing import Any

import numpy as np

from tensorbit.artifacts import read_json, write_json
from tensorbit.dtypes import bits, decode
from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.formats.verify import verify_store
from tensorbit.models.source import open_source
from tensorbit.progress import track

ROWS = 1024


def verify(model: Path, parts: Path, verified: Path, recipe: dict[str, Any], shard: int) -> None:
    source = open_source(model)
    checked = {}
    for file in track(read_json(parts / "shard.json")["parts"], f"verify shard {shard}"):
        part = Container(parts / file)
        verify_store(part)
        pruned = {name for layer in part.provenance["layers"] if layer["pruned"] for name in layer["tensors"]}
        rounded = {name: layer.get("bits") for layer in part.provenance["layers"] for name in layer["tensors"]}
        for name, entry in part.entries.items():
            width = rounded.get(name, entry.bits and recipe.get("table_bits"))
            _compare(part, source, name, recipe["sparsity"] if name in pruned else None, width, name not in rounded)
            checked[name] = part.hashes(name)
    write_json(verified, checked)


def _error(part: Store, source: Store, name: str) -> float:
    """Relative, over all rows."""
    entry, lost, whole = part.entries[name], 0.0, 1e-60
    for start in range(0, entry.shape[0], ROWS):
        ours, theirs = (decode(store.rows(name, start, start + ROWS), entry.dtype) for store in (part, source))
        lost, whole = lost + np.square(ours - theirs).sum(dtype=float), whole + np.square(theirs).sum(dtype=float)
    return float(np.sqrt(lost / whole))


def _compare(part: Store, source: Store, name: str, pattern: str | None, width: int | None, table: bool) -> None:
    ours, theirs = part.entries[name], source.entries[name]
    if (ours.shape, ours.dtype, str(ours.pattern), ours.bits) != (theirs.shape, theirs.dtype, str(pattern), width):
        cause = "has the wrong shape, type, pattern or bits"
    elif table and width and _error(part, source, name) > 4 / 2**width:
        cause = "is further from the source than rounding explains"
    elif not (pattern or width) and not np.array_equal(bits(part.read(name)), bits(source.read(name))):
        cause = "is not pruned, and yet differs from the source"
    else:
        return
    raise TensorbitError(f"{name} in {part.path} {cause}. Delete that file, and run again.")
