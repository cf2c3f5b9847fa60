"""Join the verified shards, the config and the tokenizer into model.tbm."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.formats.container import Container
from tensorbit.formats.merge import Joined
from tensorbit.formats.store import require_tensors
from tensorbit.pipeline.task import Task


def run(task: Task) -> list[Path]:
    shards = [role for role in task.job.needs if role.startswith("shard")]
    parts = [Container(task.input(role) / file) for role in shards for file in task.record(role, "shard.json")["parts"]]
    model = Joined(parts)
    source = task.source()
    model.files = source.files
    stored = {*model.entries, *model.provenance["tied"]}
    require_tensors([name for name in source.entries if name not in stored], "The pruned model")
    model.write(task.out / "model.tbm")
    write_json(task.out / "layers.json", [layer for part in parts for layer in part.provenance["layers"]])
    return [task.out / "model.tbm", task.out / "layers.json"]
