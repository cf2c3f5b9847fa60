"""The stages that take the calibration windows through the dense model."""

from functools import partial

import torch

from tensorbit.artifacts import write_json
from tensorbit.compress.fisher import FisherSums
from tensorbit.compress.harm import pruning_harm
from tensorbit.compress.sensitivity import backward, gradient_windows, loss_gradient, sampled_windows
from tensorbit.compress.strategies import MAGNITUDE
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array, save_array
from tensorbit.models.network import OUTSIDE
from tensorbit.models.streaming import Streamer
from tensorbit.models.tasks import IMAGES
from tensorbit.pattern import Pattern
from tensorbit.pipeline.making import CalibrateSettings, GradientSettings, RankSettings
from tensorbit.progress import track
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_gradient, load_windows, shard_blocks, source_network


def calibrate(job: JobContext[CalibrateSettings]) -> None:
    """Keep the hidden states at each shard's start."""
    network = source_network(job)
    starts = {blocks.start for blocks in shard_blocks(job.settings.shards, len(network.blocks)) if blocks}
    streamer = Streamer(network, load_windows(job))
    states = streamer.embed()
    for block in track(range(max(starts) + 1), "calibrate"):
        if block > 0:
            streamer.run(block - 1, states)
        if block in starts:
            save_array(job.output / f"states-{block}.part", states)


def gradients(job: JobContext[GradientSettings]) -> None:
    """Stream forward and then backward, and keep the gradient at each block's output.

    With sampled labels, each row's Fisher information is kept too.
    """
    sampled = job.settings.sampled_labels
    network = source_network(job)
    windows = load_windows(job)
    chosen = sampled_windows(windows) if sampled else gradient_windows(Streamer(network, windows))
    streamer = Streamer(network, windows[chosen])
    fisher = FisherSums(streamer)
    visitors = [partial(fisher.add, window) if sampled else None for window in range(len(chosen))]
    blocks = range(len(network.blocks))
    states = streamer.embed()
    for block in track(blocks, "gradients, forward"):
        save_array(job.output / f"input-{block}.part", states.to(torch.bfloat16))
        streamer.run(block, states)

    gradient = torch.empty_like(states)
    random = torch.Generator().manual_seed(job.settings.seed)
    with network.loaded(OUTSIDE):
        for window, visitor in enumerate(visitors):
            gradient[window] = loss_gradient(streamer, window, states[window], random, not sampled, visitor)
    for block in track(blocks[::-1], "gradients, backward"):
        save_array(job.output / f"gradient-{block}.part", gradient.to(torch.bfloat16))
        input_file = job.output / f"input-{block}.part"
        if block > 0 or sampled:
            with network.loaded(block):
                for window, hidden in enumerate(to_torch(load_array(input_file), "bf16")):
                    gradient[window] = backward(streamer, block, window, hidden, gradient[window], visitors[window])
        input_file.unlink()
    if sampled:
        if network.modality.task != IMAGES:
            fisher.add_embedding(gradient, job.settings.seed)
        fisher.save(job.output / "fisher.part")


def rank(job: JobContext[RankSettings]) -> None:
    """Measure the harm of pruning each layer, for `keep_dense`."""
    settings = job.settings
    pattern = Pattern.parse(settings.sparsity)
    damping = None if settings.method == MAGNITUDE.name else settings.damping
    network = source_network(job)
    streamer = Streamer(network, load_windows(job))
    states = streamer.embed()
    harm: dict[str, float] = {}
    for block in track(range(len(network.blocks)), "rank"):
        with network.loaded(block):
            harm |= pruning_harm(streamer, block, states, load_gradient(job, block), pattern, damping)
            streamer.advance(block, states)
    write_json(job.output / "harm.json", harm)
