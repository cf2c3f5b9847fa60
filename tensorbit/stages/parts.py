"""A shard's files: a container for each block, one for all that lies outside the blocks, and a list of them."""

from pathlib import Path

from tensorbit.formats.container import Container
from tensorbit.provenance import LayerResult
from tensorbit.records import Record


class ShardIndex(Record):
    """shard.json, which is written last."""

    parts: list[str]


def open_parts(shard: Path) -> list[Container]:
    return [Container(shard / name) for name in ShardIndex.read(shard / "shard.json").parts]


def layer_results(part: Container) -> list[LayerResult]:
    return [LayerResult.model_validate(layer) for layer in part.provenance["layers"]]
