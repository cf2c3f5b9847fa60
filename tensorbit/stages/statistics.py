"""Take the calibration windows through one shard of the dense model, and keep each block's Hessians in a part.

A killed job goes on after its last part. It runs the finished blocks forward again from its latest snapshot.
"""

import time
from pathlib import Path

import torch
from torch import Tensor

from tensorbit.compress.fisher import Fisher
from tensorbit.compress.statistics import gather_block, gather_head, save_statistics
from tensorbit.errors import say
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.machine import release_freed_pages
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.making import StatisticsSettings
from tensorbit.pipeline.steps import shard_name
from tensorbit.progress import Progress
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_states, load_windows, shard_blocks, source_network
from tensorbit.stages.parts import open_finished, part_name

SNAPSHOT_SECONDS = 120.0  # between two


def statistics(job: JobContext[StatisticsSettings]) -> None:
    """The shard with the last block also gathers the head's inputs."""
    network = source_network(job)
    blocks = shard_blocks(job.settings.shards, len(network.blocks))[job.settings.shard]
    parts = [*blocks, OUTSIDE] if len(network.blocks) - 1 in blocks else list(blocks)
    fisher = Fisher(job.input("gradients", "fisher.part"))
    # These tell a part from one of other windows, as another processor samples them.
    marks: dict[str, object] = {"windows": Container(job.input("windows", "windows.part")).hashes("array")}
    label = f"statistics of {shard_name(job.request.job)}"
    finished = 0
    while finished < len(parts) and open_finished(job.output / part_name(parts[finished]), marks):
        finished += 1
    if finished:
        say(f"{label}: keeping {finished} of {len(parts)} finished parts.")

    snapshot = job.output / "snapshot.part"
    if finished < len(parts):
        streamer = Streamer(network, load_windows(job))
        states = _states_at(job, streamer, blocks.start, blocks.start + finished, snapshot, marks)
        progress = Progress(label, len(parts), finished)
        next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
        for part in parts[finished:]:
            if part == OUTSIDE:
                inputs = list(gather_head(streamer, states))
            else:
                with network.loaded(part):
                    inputs = list(gather_block(streamer, part, states, fisher))
            job.confirm_inputs()
            job.keep(save_statistics(job.output / part_name(part), inputs, marks))
            if part != OUTSIDE and time.monotonic() > next_snapshot:
                job.keep(save_arrays(snapshot, {"states": states}, {**marks, "block": part + 1}))
                next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
            release_freed_pages()
            progress.advance()
    snapshot.unlink(missing_ok=True)


def _states_at(
    job: JobContext, streamer: Streamer, first: int, block: int, snapshot: Path, marks: dict[str, object]
) -> Tensor:
    """The hidden states at the input of `block`, in a shard that starts at `first`."""
    states = streamer.empty_states()
    saved = open_finished(snapshot, marks)
    if saved and saved.provenance["block"] <= block:
        first = saved.provenance["block"]
        states.copy_(torch.from_numpy(saved.read("states")))
    else:
        states.copy_(load_states(job, first))
    for done in range(first, block):
        streamer.run(done, states)
    return states
