"""Each kernel beside torch and beside a copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorbit import kernels
from tensorbit.compress.quantize import round_to_nearest
from tensorbit.dtypes import to_numpy
from tensorbit.encodings import Entry, Integer
from tensorbit.number_formats import INT4
from tensorbit.pattern import Pattern
from tests import twins

PATTERN = Pattern(2, 4)
HEADING = "Kernel", "ms", "torch, ms", "Speed-up", "Of copy bandwidth", "Target"
TARGETS = {"select": "70%", "pack": "70%", "multiply": "1.4 times", "multiply, 4 bits": "3 times"}


def seconds(work: Callable[[], Any], device: torch.device, calls: int) -> float:
    """Calls are queued back to back, so launches overlap as they do in use."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - began) / calls)
    return statistics.median(times)


def kernel_rows(device: torch.device, rows: int = 14336, columns: int = 4096, calls: int = 20) -> Iterator[list[str]]:
    weights, x = torch.randn(rows, columns, device=device).bfloat16(), torch.randn(1, columns, device=device)
    step, target, sparse, dual = (torch.randn(rows, columns, device=device) for _ in range(4))
    block = target[:, :128].contiguous()
    factor, half = twins.upper_factor(block.shape[1]).to(device), x.bfloat16()
    packed, mask = kernels.pack(weights, PATTERN, "bf16"), twins.mask(weights.abs(), 2, 4)
    kept, dense, small = weights[mask], weights.nbytes, packed.values.nbytes + packed.positions.nbytes
    entry = Entry((rows, columns), "bf16", PATTERN, number_format=INT4)
    rounded = round_to_nearest(kernels.select(weights, PATTERN), 4)
    integers = Integer.of(
        entry, *map(to_numpy, (rounded.levels, rounded.scales, rounded.factors)), mask.cpu().numpy()
    ).to(device)
    integer_product, smallest = integers.product(0, rows, 1), sum(blob.nbytes for blob in integers.blobs.values())
    cases = {  # bytes moved, ours, torch's
        "select": (2 * dense, lambda: kernels.select(weights, PATTERN), lambda: twins.select(weights, 2, 4)),
        "pack": (
            dense + small,
            lambda: kernels.pack(weights, PATTERN, "bf16"),
            lambda: weights[twins.mask(weights.abs(), 2, 4)],
        ),
        "unpack": (
            dense + small,
            lambda: kernels.unpack(packed),
            lambda: torch.zeros_like(weights).masked_scatter_(mask, kept),
        ),
        "check": (
            dense,
            lambda: kernels.check(weights, PATTERN, "bf16"),
            lambda: int(((weights != 0).view(-1, 4).sum(1) > 2).sum() + (~weights.isfinite()).sum()),
        ),
        "project": (
            6 * step.nbytes,
            lambda: kernels.project(step, target, 0.5, PATTERN, sparse, dual),
            lambda: twins.project(step, target, 0.5, 2, 4, dual),
        ),
        "sweep": (
            3 * block.nbytes,
            lambda: kernels.sweep(block.clone(), factor, PATTERN),
            lambda: twins.sweep(block, factor, 2, 4),
        ),
        "multiply": (small, lambda: kernels.multiply(x, packed), lambda: half @ weights.T),
        "multiply, 4 bits": (smallest, lambda: integer_product(x), lambda: half @ weights.T),
    }
    bandwidth = 2 * step.nbytes / seconds(lambda: sparse.copy_(step), device, calls)
    for name, (moved, *works) in cases.items():
        ours, theirs = (seconds(work, device, calls) for work in works)
        yield [
            name,
            f"{ours * 1e3:.3f}",
            f"{theirs * 1e3:.3f}",
            f"{theirs / ours:.2f}",
            f"{moved / ours / bandwidth:.0%}",
            TARGETS.get(name, ""),
        ]
