"""Take the calibration windows through the dense model, and keep the states at each shard's start."""

from pathlib import Path

from tensorbit.formats.arrays import save_array
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.task import Task
from tensorbit.progress import track


def run(task: Task) -> list[Path]:
    network, shards = task.network(), task.settings["shards"]
    count = len(shards) if isinstance(shards, list) else shards
    ranges = [task.shard_blocks(shard, len(network.blocks)) for shard in range(count)]
    starts = {blocks.start for blocks in ranges if blocks}
    streamer = Streamer(network, task.windows())
    states, files = streamer.embed(), []
    for block in track(range(max(starts) + 1), "calibrate"):
        if block:
            streamer.run(block - 1, states)
        if block in starts:
            files.append(save_array(task.out / f"states-{block}.part", states))
    return files
