"""Each kernel beside torch and beside a copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from tensorbit import kernels
from tensorbit.encodings import Entry, Integer
from tensorbit.number_formats import BY_BITS, Q4_K, NumberFormat
from tensorbit.pattern import Pattern, ceil_div
from tensorbit.quantized import Quantized
from tests import twins

PATTERN = Pattern(2, 4)
HEADING = "Kernel", "ms", "torch, ms", "Speed-up", "Of copy bandwidth", "Target"
TARGETS = {"select": "70%", "pack": "70%", "multiply": "1.4 times", "multiply, 4 bits": "3 times"}


class Case(NamedTuple):
    bytes_moved: int
    kernel: Callable[[], object]
    in_torch: Callable[[], object]


def seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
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


def _random_integers(mask: torch.Tensor, number_format: NumberFormat) -> Integer:
    rows, columns = mask.shape
    levels = torch.tensor(number_format.levels, dtype=torch.int8)[torch.randint(len(number_format.levels), mask.shape)]
    scales = torch.rand(rows, ceil_div(columns, number_format.group_size))
    entry = Entry((rows, columns), "bf16", PATTERN, number_format=number_format)
    return Integer.of(
        entry, Quantized(number_format, levels.numpy(), scales.numpy(), torch.ones(columns).numpy()), mask.cpu().numpy()
    )


def kernel_rows(device: torch.device, rows: int = 14336, columns: int = 4096, calls: int = 20) -> Iterator[list[str]]:
    weights = torch.randn(rows, columns, device=device).bfloat16()
    x = torch.randn(1, columns, device=device)
    x_bf16 = x.bfloat16()
    step, target, sparse, dual = (torch.randn(rows, columns, device=device) for _ in range(4))
    block = target[:, :128].contiguous()
    factor = twins.upper_factor(block.shape[1]).to(device)
    chunk, grid = twins.rounding_chunk(min(columns, 256), ceil_div(rows, 32) * 32, Q4_K, device=device)
    packed = kernels.pack(weights, PATTERN, "bf16")
    mask = twins.mask(weights.abs(), 2, 4)
    kept = weights[mask]
    dense_bytes = weights.nbytes
    packed_bytes = packed.values.nbytes + packed.positions.nbytes
    cases = {
        "select": Case(2 * dense_bytes, lambda: kernels.select(weights, PATTERN), lambda: twins.select(weights, 2, 4)),
        "pack": Case(
            dense_bytes + packed_bytes,
            lambda: kernels.pack(weights, PATTERN, "bf16"),
            lambda: weights[twins.mask(weights.abs(), 2, 4)],
        ),
        "unpack": Case(
            dense_bytes + packed_bytes,
            lambda: kernels.unpack(packed),
            lambda: torch.zeros_like(weights).masked_scatter_(mask, kept),
        ),
        "check": Case(
            dense_bytes,
            lambda: kernels.check(weights, PATTERN, "bf16"),
            lambda: int(((weights != 0).view(-1, 4).sum(1) > 2).sum() + (~weights.isfinite()).sum()),
        ),
        "project": Case(
            6 * step.nbytes,
            lambda: kernels.project(step, target, 0.5, PATTERN, sparse, dual),
            lambda: twins.project(step, target, 0.5, 2, 4, dual),
        ),
        "sweep": Case(
            3 * block.nbytes,
            lambda: kernels.sweep(block.clone(), factor, PATTERN),
            lambda: twins.sweep(block, factor, 2, 4),
        ),
        "round_chunk": Case(
            2 * chunk.values.nbytes,
            lambda: kernels.round_chunk(chunk._replace(values=chunk.values.clone()), grid),
            lambda: twins.round_chunk(chunk, grid),
        ),
        "multiply": Case(packed_bytes, lambda: kernels.multiply(x, packed), lambda: x_bf16 @ weights.T),
    }
    for bits, number_format in sorted(BY_BITS.items()):
        integers = _random_integers(mask, number_format).to(device)
        multiply = partial(integers.product(0, rows, 1), x)
        size = integers.stored_bytes(integers.entry)
        cases[f"multiply, {bits} bits"] = Case(size, multiply, lambda: x_bf16 @ weights.T)
    bandwidth = 2 * step.nbytes / seconds(lambda: sparse.copy_(step), device, calls)
    for name, case in cases.items():
        kernel_seconds = seconds(case.kernel, device, calls)
        torch_seconds = seconds(case.in_torch, device, 1 if name == "round_chunk" else calls)  # which takes long
        yield [
            name,
            f"{kernel_seconds * 1e3:.3f}",
            f"{torch_seconds * 1e3:.3f}",
            f"{torch_seconds / kernel_seconds:.2f}",
            f"{case.bytes_moved / kernel_seconds / bandwidth:.0%}",
            TARGETS.get(name, ""),
        ]
