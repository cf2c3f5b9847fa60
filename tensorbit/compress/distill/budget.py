"""What a run takes in memory and time."""

import torch

from tensorbit.compress.distill import products
from tensorbit.compress.distill.schedule import PASSES, Schedule, memory
from tensorbit.compress.distill.team import Team
from tensorbit.cpu.cores import free_memory
from tensorbit.errors import TensorbitError, say
from tensorbit.matmul import measured_flops
from tensorbit.models.network import Network
from tensorbit.models.streaming import BATCH_TOKENS
from tensorbit.progress import duration, size


def announce(network: Network, schedule: Schedule, team: Team) -> bool:
    """Say what the run takes, or refuse it. Returns whether activations must be computed twice to fit."""
    layers, width = network.block_layers(), network.precision.itemsize
    inside = sum(layer.count for layer in layers)
    outside = sum(entry.count for entry in network.store.entries.values()) - inside
    fixed = memory(inside, outside, width, team.size)
    saved = 2 * width * max(BATCH_TOKENS, schedule.length) * sum(sum(layer.shape) for layer in layers)
    least = fixed + saved * (2 / len(network.blocks) + 0.05) + 2 * width * inside / len(network.blocks)
    on_gpu = team.device.type == "cuda"
    room = min(team.gather(torch.cuda.mem_get_info()[0] if on_gpu else free_memory() / team.size))
    if least > room:
        raise TensorbitError(
            f"Distillation needs about {size(least)} on each device, and {size(room)} is free. Raise distill_devices, "
            "or set distill_tokens to 0. The one-shot model is kept."
        )
    recompute = fixed + saved > 0.9 * room
    if team.rank == 0:
        flops = 2 * PASSES * (inside + outside) * schedule.steps * schedule.batch * schedule.length
        seconds = flops / team.size / measured_flops(team.device, network.precision, products.linear)
        needed = size(least if recompute else fixed + saved)
        say(f"distill: {schedule.steps} steps, in about {needed} on each device and {duration(seconds)}.")
    return recompute
