"""Measure the harm of pruning each layer, so that every shard makes the same `keep_dense` choice."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.compress.harm import measure_harm
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.pipeline.task import Task
from tensorbit.progress import track


def run(task: Task) -> list[Path]:
    network, pattern = task.network(), Pattern.parse(task.settings["sparsity"])
    damping = task.settings["damping"] if task.settings["method"] == "ehap" else None
    streamer = Streamer(network, task.windows())
    states = streamer.embed()
    harm: dict[str, float] = {}
    for block in track(range(len(network.blocks)), "rank"):
        with network.loaded(block):
            harm |= measure_harm(streamer, block, states, task.gradient(block), pattern, damping)
            streamer.advance(block, states)
    write_json(task.out / "harm.json", harm)
    return [task.out / "harm.json"]
