"""The stages that take the calibration windows through the dense model."""

import torch

from tensorbit.artifacts import write_json
from tensorbit.compress.harm import pruning_harm
from tensorbit.compress.sensitivity import backward, gradient_windows, loss_gradient
from tensorbit.compress.strategies import MAGNITUDE
from tensorbit.compress.trials import split_for_trials
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array, save_array
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.pipeline.definitions import CalibrateSettings, GradientSettings, RankSettings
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

    For the trials, that at the embedding's output is kept too, as block -1.
    """
    for_trials = job.settings.for_trials
    network = source_network(job)
    windows = load_windows(job)
    if for_trials:
        windows = windows[split_for_trials(windows).judging]
    streamer = Streamer(network, windows[gradient_windows(Streamer(network, windows))])
    blocks = range(len(network.blocks))
    states = streamer.embed()
    for block in track(blocks, "gradients, forward"):
        save_array(job.output / f"input-{block}.part", states.to(torch.bfloat16))
        streamer.run(block, states)
    gradient = loss_gradient(streamer, states, job.settings.seed, text_labels=not for_trials)
    for block in track(blocks[::-1], "gradients, backward"):
        save_array(job.output / f"gradient-{block}.part", gradient.to(torch.bfloat16))
        input_file = job.output / f"input-{block}.part"
        if block > 0 or for_trials:
            with network.loaded(block):
                for window, hidden in enumerate(to_torch(load_array(input_file), "bf16")):
                    gradient[window] = backward(streamer, block, window, hidden, gradient[window]).gradient
        input_file.unlink()
    if for_trials:
        save_array(job.output / "gradient--1.part", gradient.to(torch.bfloat16))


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
