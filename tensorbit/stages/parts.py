"""A shard's files: a container for each block, one for all that lies outside the blocks, and a list of them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorbit.errors import TensorbitError
from tensorbit.formats.container import Container
from tensorbit.provenance import LayerResult
from tensorbit.records import Record


class ShardIndex(Record):
    """shard.json, which is written last."""

    parts: list[str]


def part_name(part: int) -> str:
    """A part is a block's number, or below 0 for what lies outside the blocks."""
    return "outside.part" if part < 0 else f"block-{part}.part"


def open_finished(path: Path, marks: Mapping[str, object], assumed: Mapping[str, object] = {}) -> Container | None:
    """A sound file that an earlier attempt finished, with these marks. `assumed` stands for any that it lacks."""
    with suppress(OSError, TensorbitError):
        earlier = Container(path)
        earlier.check_bytes()
        found = {**assumed, **earlier.provenance}
        if all(found.get(key) == value for key, value in marks.items()):
            return earlier
    return None


def open_parts(shard: Path) -> list[Container]:
    return [Container(shard / name) for name in ShardIndex.read(shard / "shard.json").parts]


def layer_results(part: Container) -> list[LayerResult]:
    return [LayerResult.model_validate(layer) for layer in part.provenance["layers"]]
