"""The memory and time that a run takes, and where it trades one for the other. Neither trade changes the result."""

from typing import NamedTuple

import torch

from tensorbit.compress.distill import products
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.compress.distill.schedule import PASSES, Schedule, memory
from tensorbit.errors import TensorbitError, say
from tensorbit.machine import free_memory
from tensorbit.matmul import measured_flops
from tensorbit.models.network import Network
from tensorbit.models.streaming import BATCH_TOKENS
from tensorbit.progress import duration, size


class Budget(NamedTuple):
    recompute: bool  # activations are computed again in the backward pass, to fit
    cache_teacher: bool  # the teacher's last hidden states stay on the host, for a text that is read again


def choose_budget(network: Network, schedule: Schedule, group: ProcessGroup, samples: int, states: int) -> Budget:
    """Choose the trades and print the estimate, or refuse the run. `states` counts one sample's last hidden values."""
    layers = network.block_layers()
    blocks = len(network.blocks)
    itemsize = network.precision.itemsize
    block_weights = sum(layer.count for layer in layers)
    all_weights = sum(entry.count for entry in network.store.entries.values())

    # All of these are bytes on each device.
    weight_bytes = memory(block_weights, all_weights - block_weights, itemsize, group.size)
    activations_per_token = sum(sum(layer.shape) for layer in layers)
    activation_bytes = 2 * itemsize * max(BATCH_TOKENS, schedule.length) * activations_per_token
    gathered_block_bytes = 2 * itemsize * block_weights / blocks
    least_bytes = weight_bytes + activation_bytes * (2 / blocks + 0.05) + gathered_block_bytes
    on_gpu = group.device.type == "cuda"
    free_bytes = min(group.gather(torch.cuda.mem_get_info()[0] if on_gpu else free_memory() / group.size))
    if least_bytes > free_bytes:
        raise TensorbitError(
            f"Distillation needs about {size(least_bytes)} on each device, and {size(free_bytes)} is free. "
            "Raise distill_devices, or set distill_tokens to 0. The one-shot model is kept."
        )
    recompute = weight_bytes + activation_bytes > 0.9 * free_bytes
    needed_bytes = least_bytes if recompute else weight_bytes + activation_bytes

    spare_host_bytes = min(group.gather(free_memory() / group.size)) if on_gpu else free_bytes - needed_bytes
    cache_bytes = torch.float32.itemsize * states * samples / group.size
    repeated_steps = max(0, schedule.steps - schedule.steps_per_epoch(samples))
    cache_teacher = repeated_steps > 0 and cache_bytes < spare_host_bytes / 2
    if cache_teacher and not on_gpu:
        needed_bytes += cache_bytes

    if group.rank == 0:
        weight_uses = PASSES * all_weights * schedule.steps
        if cache_teacher:
            weight_uses -= block_weights * repeated_steps
        flops = 2 * weight_uses * schedule.step_tokens
        seconds = flops / group.size / measured_flops(group.device, network.precision, products.linear)
        say(f"distill: {schedule.steps} steps, in about {size(needed_bytes)} on each device and {duration(seconds)}.")
    return Budget(recompute, cache_teacher)
