"""Stream forward and then backward through the dense model, keeping the gradient at each block's output."""

from pathlib import Path

import torch

from tensorbit.compress.sensitivity import backward, gradient_windows, loss_gradient
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array, save_array
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.task import Task
from tensorbit.progress import track


def run(task: Task) -> list[Path]:
    network, windows = task.network(), task.windows()
    streamer = Streamer(network, windows[gradient_windows(Streamer(network, windows))])
    blocks, states = range(len(network.blocks)), streamer.embed()
    for block in track(blocks, "gradients, forward"):
        save_array(task.out / f"input-{block}.part", states.to(torch.bfloat16))
        streamer.run(block, states)
    gradient, files = loss_gradient(streamer, states, task.settings["seed"]), []
    for block in track(blocks[::-1], "gradients, backward"):
        files.append(save_array(task.out / f"gradient-{block}.part", gradient.to(torch.bfloat16)))
        inputs = to_torch(load_array(task.out / f"input-{block}.part"), "bf16")
        with network.loaded(block):
            for window in range(len(inputs) if block else 0):
                gradient[window] = backward(streamer, block, inputs[window], gradient[window])
        (task.out / f"input-{block}.part").unlink()
    return files
