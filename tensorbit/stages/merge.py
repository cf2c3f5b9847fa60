"""Join the verified shards, the config and the tokenizer into model.tbm."""

from tensorbit.artifacts import write_json
from tensorbit.formats.merge import Joined
from tensorbit.formats.store import require_tensors
from tensorbit.stages.context import JobContext
from tensorbit.stages.parts import layer_results, open_parts
from tensorbit.stages.verify import require_planned


def merge(job: JobContext) -> None:
    plan = job.plan()
    parts = [part for shard in job.inputs("shard") for part in open_parts(shard)]
    joined = Joined(parts)
    for part in parts:
        require_planned(part, plan)
    stored = {*joined.entries, *joined.provenance["tied"]}
    require_tensors([name for name in plan.tensors if name not in stored], "The pruned model")
    joined.files = job.open_source().files
    joined.write(job.output / "model.tbm")
    write_json(job.output / "layers.json", [layer.as_json() for part in parts for layer in layer_results(part)])
