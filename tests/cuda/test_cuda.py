"""All that can be shown of the GPU path without a GPU; and the same kernel tests on one, if it is there."""

import json
import sys
from pathlib import Path

import pytest
import tiny
import torch

from benchmarks import stand_in
from tensorbit.compress.block import BlockPruner
from tensorbit.cuda import kernels, products, rounding
from tensorbit.devices import choose_device
from tensorbit.errors import TensorbitError

HERE = Path(__file__).parent
ON_DEVICE = [sys.executable, "-m", "pytest", "-q", HERE / "on_device.py"]
FACTORIES = [
    name
    for name, value in (vars(kernels) | vars(products) | vars(rounding)).items()
    if hasattr(value, "cache_info") and not name.startswith("_")
]


@pytest.mark.slow
@pytest.mark.parametrize("selection", ["prune_stage", "not prune_stage"])
def test_cuda_kernels_in_the_simulator(selection):
    assert " passed" in tiny.call([*ON_DEVICE, "-k", selection], tiny.ROOT, NUMBA_ENABLE_CUDASIM="1").stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_kernels_on_the_gpu():
    assert " passed" in tiny.call(ON_DEVICE, tiny.ROOT).stdout


@pytest.mark.slow
def test_cuda_kernels_compile_without_spills():
    reports = json.loads(tiny.call([sys.executable, HERE / "compile_all.py"], tiny.ROOT).stdout)
    assert {report["kernel"].split()[0] for report in reports} == set(FACTORIES)
    assert [report for report in reports if not report["spills"] or any(report["spills"])] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_refused_without_a_gpu_and_auto_says_why(llama, tmp_path):
    with pytest.raises(TensorbitError, match="set to cuda, but torch"):
        tiny.run_jobs(llama, tmp_path, device="cuda")
    assert not list(tmp_path.rglob("*.part"))
    assert choose_device("auto").name == "cpu" and "CUDA" in choose_device("auto").reason


def test_cuda_out_of_memory_names_the_setting_and_keeps_blocks(llama, tmp_path, monkeypatch):
    run = BlockPruner.run

    def failing(self, *arguments):
        if self.block == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return run(self, *arguments)

    monkeypatch.setattr(BlockPruner, "run", failing)
    with pytest.raises(TensorbitError, match=r"Out of GPU memory.*sequence_length"):
        tiny.run_jobs(llama, tmp_path, shards=1)
    assert sorted(path.name for path in tmp_path.rglob("block-*")) == ["block-0.part", "block-1.part"]


@pytest.mark.slow
def test_cuda_path_leaves_no_tensor_on_the_wrong_device():
    """In a process of its own, since it registers a device with torch."""
    assert " passed" in tiny.call([sys.executable, "-m", "pytest", "-q", HERE / "placement.py"], tiny.ROOT).stdout


@pytest.mark.slow
def test_cuda_kernels_launch_through_numba_on_a_stand_in_driver(tmp_path):
    printed = tiny.call([sys.executable, HERE / "on_driver.py"], tiny.ROOT, **stand_in.build(tmp_path)).stdout
    assert printed.split() == sorted(FACTORIES)


@pytest.mark.slow
def test_cuda_driver_that_is_too_old_is_named(tmp_path):
    script = "import torch, tensorbit.cli.main as c; torch.version.cuda = '13.0'; raise SystemExit(c.main(['doctor']))"
    printed = tiny.call([sys.executable, "-c", script], tmp_path, STAND_IN_CUDA="12040", **stand_in.build(tmp_path))
    assert "only CUDA 12" in printed.stdout and "`cuda12`" in printed.stdout
