"""Stream forward and then backward through the dense model, keeping the gradient at each block's output."""

from pathlib import Path

import torch

from tensorbit.compress.sensitivity import backward, gradient_windows, loss_gradient
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array, save_array
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.progress import track
from tensorbit.stages.loading import load_tensor, open_network


def gradients(model: Path, windows: Path, folder: Path, seed: int, device: str) -> None:
    network, tokens = open_network(open_source(model), device), load_tensor(windows)
    streamer = Streamer(network, tokens[gradient_windows(Streamer(network, tokens))])
    blocks, states = range(len(network.blocks)), streamer.embed()
    for block in track(blocks, "gradients, forward"):
        save_array(folder / f"input-{block}.part", states.to(torch.bfloat16))
        streamer.run(block, states)
    gradient = loss_gradient(streamer, states, seed)
    for block in track(blocks[::-1], "gradients, backward"):
        save_array(folder / f"gradient-{block}.part", gradient.to(torch.bfloat16))
        inputs = to_torch(load_array(folder / f"input-{block}.part"), "bf16")
        with network.loaded(block):
            for window in range(len(inputs) if block else 0):
                gradient[window] = backward(streamer, block, window, inputs[window], gradient[window])
        (folder / f"input-{block}.part").unlink()
