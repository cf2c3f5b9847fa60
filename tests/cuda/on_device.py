"""The CUDA kernels against their CPU twins. test_cuda.py runs this file in the simulator, and on any GPU."""

import os

import pytest
import torch
import twins

from tensorbit import kernels
from tensorbit.compress import solvers
from tensorbit.cuda import launch
from tensorbit.devices import choose_device, simulating
from tensorbit.dtypes import bits, to_numpy
from tensorbit.formats.container import Container
from tensorbit.formats.diff import compare
from tensorbit.number_formats import FORMATS
from tensorbit.pattern import Pattern

DEVICE = choose_device("cuda").torch()
SIMULATED = simulating()
# pattern, rows, groups: ragged in both directions, and more than one block of threads each way
CASES = [(Pattern(2, 4), 19, 35), (Pattern(3, 7), 5, 5), (Pattern(31, 32), 2, 2)]
CASES += [] if SIMULATED else [(Pattern(2, 4), 4099, 1027), (Pattern(8, 16), 300, 70)]
cases = pytest.mark.parametrize("pattern, rows, groups", CASES, ids=str)


def same(on_cuda, on_cpu):
    return on_cuda.device.type == DEVICE.type and (to_numpy(on_cuda) == bits(on_cpu)).all()


@cases
@pytest.mark.parametrize("dtype", twins.DTYPES)
def test_moving_values(pattern, rows, groups, dtype):
    """numpy arrays always go to the CPU kernels, and torch tensors here to the CUDA ones."""
    weights = twins.awkward(rows, groups * pattern.m, dtype)
    host, moved = to_numpy(weights), weights.to(DEVICE)
    on_cuda, on_cpu = kernels.pack(moved, pattern, dtype), kernels.pack(host, pattern, dtype)
    assert same(on_cuda.values, on_cpu.values) and same(on_cuda.positions, on_cpu.positions)
    assert same(kernels.select(moved, pattern), kernels.select(host, pattern))
    assert same(kernels.unpack(on_cuda), kernels.unpack(on_cpu))
    inputs = twins.awkward(2, groups * pattern.m, "fp32")
    expected = torch.from_numpy(kernels.multiply(inputs.numpy(), on_cpu))
    # Here and below, the back ends add up in different orders, in fp32.
    torch.testing.assert_close(kernels.multiply(inputs.to(DEVICE), on_cuda).cpu(), expected, atol=1e-3, rtol=1e-4)
    weights[0, 0], weights[-1, -1] = torch.inf, torch.nan
    assert kernels.check(weights.to(DEVICE), pattern, dtype) == kernels.check(to_numpy(weights), pattern, dtype)


@pytest.mark.parametrize("pattern", [Pattern(2, 4), None], ids=str)
@pytest.mark.parametrize("name", twins.KERNEL_FORMATS)
def test_integers(name, pattern):
    rows, columns = (19, 72) if SIMULATED else (1027, 4100)
    host, weights = twins.integers(rows, columns, twins.NUMBER_FORMATS[name], pattern)
    moved, inputs = host.to(DEVICE), twins.off_the_ties(1 if SIMULATED else 9, host)
    assert torch.equal(moved.exact(3, rows).cpu(), weights[3:])
    expected = twins.integer_product(inputs, weights, host)
    on_cuda = moved.product(0, rows, 1)(inputs.to(DEVICE)).cpu()
    assert (on_cuda - expected).abs().max() < 1e-4 * expected.abs().max()


@cases
def test_project(pattern, rows, groups):
    host = [twins.awkward(rows, groups * pattern.m, "fp32", seed) for seed in range(4)]
    moved = [array.to(DEVICE, copy=True) for array in host]
    for step, target, sparse, dual in (moved, [array.numpy() for array in host]):
        kernels.project(step, target, 0.75, pattern, sparse, dual)
    assert torch.equal(moved[2].cpu(), host[2])
    torch.testing.assert_close([array.cpu() for array in moved], host)


@cases
def test_sweep(pattern, rows, groups):
    width = min(groups, 128 // pattern.m) * pattern.m
    host, factor = twins.awkward(min(rows, 2 if SIMULATED else 64), width, "fp32"), twins.upper_factor(width)
    moved = host.to(DEVICE, copy=True)
    on_cuda = kernels.sweep(moved, factor.to(DEVICE), pattern)
    on_cpu = torch.from_numpy(kernels.sweep(host.numpy(), factor.numpy(), pattern))
    torch.testing.assert_close((moved.cpu(), on_cuda.cpu()), (host, on_cpu), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name, masked", [("Q2_K", False), ("Q3_K", True), ("iq4_nl", False), ("int8-rows", False)])
def test_round_chunk(name, masked):
    sizes = (64, 4) if SIMULATED else (256, 1027)
    host, grid = twins.rounding_chunk(*sizes, FORMATS[name], 1, masked)
    moved, _ = twins.rounding_chunk(*sizes, FORMATS[name], 1, masked, DEVICE)
    kernels.round_chunk(moved, grid)
    twins.require_same_rounding(moved, *twins.round_chunk(host, grid))


@pytest.mark.parametrize("strategy, solver", [("Iterative", "project"), ("OneShot", "sweep")])
def test_prune_stage(tmp_path, monkeypatch, strategy, solver):
    import tiny  # which needs Snakemake, unlike the rest of this file

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = tiny.make_model(tmp_path / "source", vocab_size=258, **sizes)
    settings = {"until": "merge", "strategy": strategy, "shards": 1, "calibration": tiny.make_text(tmp_path / "text")}
    settings["evaluation"] = tiny.make_text(tmp_path / "other", 1)
    monkeypatch.setattr(solvers, "STEPS", 2)
    used = set()
    real_launch = launch._launch

    def recording_launch(kernel, *arguments):
        used.add(kernel)
        real_launch(kernel, *arguments)

    monkeypatch.setattr(launch, "_launch", recording_launch)
    on_cuda = tiny.run_jobs(source, tmp_path / "cuda", device="cuda", **settings)
    assert {getattr(launch.kernels, name)(2, 4) for name in (solver, "pack", "check")} <= used
    used.clear()
    monkeypatch.setitem(os.environ, "NUMBA_ENABLE_CUDASIM", "0")
    on_cpu = tiny.run_jobs(source, tmp_path / "cpu", device="cpu", **settings)
    assert not used
    for difference in compare(Container(on_cuda.model), Container(on_cpu.model), 2e-3):
        # A real GPU rounds its products otherwise, which may tip a near tie.
        assert difference.same if SIMULATED else difference.mask_agreement > 0.85
