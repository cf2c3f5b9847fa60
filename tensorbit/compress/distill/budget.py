"""What a run takes, and where it trades memory against time. Neither trade changes the result."""

from typing import NamedTuple

import torch

from tensorbit.compress.distill import products
from tensorbit.compress.distill.process_group import Team
from tensorbit.compress.distill.schedule import PASSES, Schedule, memory
from tensorbit.errors import TensorbitError, say
from tensorbit.machine import free_memory
from tensorbit.matmul import measured_flops
from tensorbit.models.network import Network
from tensorbit.models.streaming import BATCH_TOKENS
from tensorbit.progress import duration, size


class Budget(NamedTuple):
    recompute: bool  # activations are computed twice, to fit
    remember: bool  # the teacher's last states stay on the host, for a text that is read again


def announce(network: Network, schedule: Schedule, team: Team, windows: int, states: int) -> Budget:
    """Say what the run takes, or refuse it. Each of the `windows` has that many last `states`."""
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
    needed = least if recompute else fixed + saved
    spare = min(team.gather(free_memory() / team.size)) if on_gpu else room - needed
    repeats, targets = max(0, schedule.steps - schedule.lessons(windows)), 4 * states * windows / team.size
    remember = repeats > 0 and targets < spare / 2
    if team.rank == 0:
        weights = PASSES * (inside + outside) * schedule.steps - remember * inside * repeats
        flops = 2 * weights * schedule.batch * schedule.length
        seconds = flops / team.size / measured_flops(team.device, network.precision, products.linear)
        needed += targets if remember and not on_gpu else 0
        say(f"distill: {schedule.steps} steps, in about {size(needed)} on each device and {duration(seconds)}.")
    return Budget(recompute, remember)
