"""The GPU benchmark is rarely run, so its code runs here on the CPU, at a tiny size."""

import torch

from benchmarks import gpu


def test_the_gpu_benchmark_times_every_kernel_and_a_block(tmp_path):
    names = [row[0] for row in gpu.kernel_rows(torch.device("cpu"), rows=16, columns=32, calls=1)]
    assert names == ["select", "pack", "unpack", "check", "project", "sweep", "multiply"]
    shape = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
    assert len(list(gpu.block_rows(tmp_path, "cpu", windows=2, length=16, **shape))) == 2
    assert len(list(tmp_path.rglob("block-*.part"))) == 5
