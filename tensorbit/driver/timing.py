"""Time this machine for a moment, so that a dry run can turn a job's work into seconds."""

import time
from functools import cache

import torch

from tensorbit.devices import choose_device
from tensorbit.matmul import linear, measured_flops, rough_dtype
from tensorbit.pipeline.resources import Speed

PROBE_BYTES = 256 << 20  # more than a processor's caches hold


@cache
def measured_speed(device_name: str, threads: int) -> Speed:
    device = choose_device(device_name).torch()
    callers_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return Speed(
            rough_flops=measured_flops(device, rough_dtype(device), linear),
            exact_flops=measured_flops(device, torch.float32, linear),
            bandwidth=_measured_bandwidth(device),
        )
    finally:
        torch.set_num_threads(callers_threads)


def _measured_bandwidth(device: torch.device) -> float:
    values = torch.ones(PROBE_BYTES // torch.float32.itemsize, device=device)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - began)
    return PROBE_BYTES / min(times)
