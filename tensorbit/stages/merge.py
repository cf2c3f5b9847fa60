"""Join the verified shards, the config and the tokenizer into model.tbm."""

from pathlib import Path

from tensorbit.artifacts import read_json, write_json
from tensorbit.formats.container import Container
from tensorbit.formats.merge import Joined
from tensorbit.formats.store import require_tensors
from tensorbit.models.source import open_source


def merge(model: Path, shards: list[Path], container: Path, layers: Path) -> None:
    parts = [Container(shard / file) for shard in shards for file in read_json(shard / "shard.json")["parts"]]
    joined, source = Joined(parts), open_source(model)
    joined.files = source.files
    stored = {*joined.entries, *joined.provenance["tied"]}
    require_tensors([name for name in source.entries if name not in stored], "The pruned model")
    joined.write(container)
    write_json(layers, [layer for part in parts for layer in part.provenance["layers"]])
