"""The CUDA tests on real hardware, then each kernel beside torch and beside a copy, then a 7B-wide block.

This needs neither snakemake nor a network.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import ROOT, print_table
from benchmarks.synthetic import MISTRAL_7B, write_model, write_text
from tensorbit import TensorbitError, kernels
from tensorbit.devices import choose_device
from tensorbit.legacy.shards import Shards
from tensorbit.pattern import Pattern
from tensorbit.recipe import parse_recipes
from tests import twins

PATTERN = Pattern(2, 4)
WINDOWS, LENGTH = 128, 2048


def _seconds(work: Callable[[], Any], device: torch.device, calls: int) -> float:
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
    }
    bandwidth = 2 * step.nbytes / _seconds(lambda: sparse.copy_(step), device, calls)
    for name, (moved, *works) in cases.items():
        ours, theirs = (_seconds(work, device, calls) for work in works)
        yield [
            name,
            f"{ours * 1e3:.3f}",
            f"{theirs * 1e3:.3f}",
            f"{theirs / ours:.2f}",
            f"{moved / ours / bandwidth:.0%}",
        ]


def block_rows(
    folder: Path, device: str, windows: int = WINDOWS, length: int = LENGTH, **shape: int
) -> Iterator[list[str]]:
    """The prune stage on one block and on three. The difference leaves out compiling and starting."""
    texts = {
        role: str(write_text(folder / role, 2 * windows * length, seed))
        for seed, role in enumerate(("calibration", "evaluation"))
    }
    settings = {
        **texts,
        "shards": 1,
        "device": device,
        "calibration_samples": windows,
        "sequence_length": length,
        "evaluation_samples": 1,
    }
    seconds = []
    for attempt, blocks in enumerate((1, 1, 3)):
        model, results = (
            write_model(folder / f"model-{blocks}", num_hidden_layers=blocks, **shape),
            folder / f"results-{attempt}",
        )
        shards = Shards(parse_recipes({"model": str(model), **settings})[0], results)
        inputs, began = shards.calibrate(), time.perf_counter()
        shards.prune(0, inputs)
        seconds.append(time.perf_counter() - began)
    each = (seconds[2] - seconds[1]) / 2
    yield ["Seconds for a block", f"{each:.1f}"]
    yield [
        "Minutes for Mistral-7B, extrapolated",
        f"{(seconds[0] + each * (MISTRAL_7B['num_hidden_layers'] - 1)) / 60:.1f}",
    ]


def main() -> None:
    try:
        device = choose_device("cuda").torch()
    except TensorbitError as error:
        sys.exit(f"error: {error}")
    if subprocess.run([sys.executable, "-m", "pytest", "tests/cuda/on_device.py"], cwd=ROOT).returncode:
        sys.exit("The kernels fail their tests on this GPU, so they are not timed.")
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    print_table(("14336 x 4096, bf16", "ms", "torch, ms", "Speed-up", "Of copy bandwidth"), kernel_rows(device))
    torch.cuda.reset_peak_memory_stats(device)
    with tempfile.TemporaryDirectory() as folder:
        print_table((f"Iterative, {WINDOWS} x {LENGTH} tokens", "Result"), block_rows(Path(folder), "cuda"))
    print(f"| Peak GPU memory | {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB |")


if __name__ == "__main__":
    main()
