"""Take the calibration windows through the dense model, and keep the states at each shard's start."""

from pathlib import Path

from tensorbit.formats.arrays import save_array
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.progress import track
from tensorbit.stages.loading import Shards, load_tensor, open_network, shard_blocks


def calibrate(model: Path, windows: Path, states: Path, shards: Shards, device: str) -> None:
    network = open_network(open_source(model), device)
    starts = {blocks.start for blocks in shard_blocks(shards, len(network.blocks)) if blocks}
    streamer = Streamer(network, load_tensor(windows))
    hidden = streamer.embed()
    for block in track(range(max(starts) + 1), "calibrate"):
        if block:
            streamer.run(block - 1, hidden)
        if block in starts:
            save_array(states / f"states-{block}.part", hidden)
