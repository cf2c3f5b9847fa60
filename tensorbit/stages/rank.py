"""Measure the harm of pruning each layer, so that every shard makes the same `keep_dense` choice."""

from pathlib import Path

from tensorbit.artifacts import write_json
from tensorbit.compress.harm import measure_harm
from tensorbit.compress.strategies import MAGNITUDE
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.progress import track
from tensorbit.stages.loading import load_gradient, load_tensor, open_network


def rank(
    model: Path, windows: Path, gradients: Path, harm: Path, sparsity: str, method: str, damping: float, device: str
) -> None:
    network, pattern = open_network(open_source(model), device), Pattern.parse(sparsity)
    streamer, trial = Streamer(network, load_tensor(windows)), None if method == MAGNITUDE.name else damping
    states = streamer.embed()
    found: dict[str, float] = {}
    for block in track(range(len(network.blocks)), "rank"):
        with network.loaded(block):
            found |= measure_harm(streamer, block, states, load_gradient(gradients, block), pattern, trial)
            streamer.advance(block, states)
    write_json(harm, found)
