"""The solver that rounds: its kernel, its Hessian, and what it does for loud tokens."""

import math

import numpy as np
import pytest
import tiny
import torch
import twins

from benchmarks import levels
from tensorbit import kernels
from tensorbit.compress.fisher import Fisher, FisherSums
from tensorbit.compress.hessian import DAMPING, factored
from tensorbit.compress.quantize import quantize
from tensorbit.compress.scale_steps import ScaleLimits
from tensorbit.compress.statistics import gather_block
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.number_formats import FORMATS, INT4, INT8, Q4_K, Q8_0, UNEVEN4

every_format = pytest.mark.parametrize("number_format", FORMATS.values(), ids=FORMATS)


def correlated_inputs(tokens, columns, seed=0):
    random = torch.Generator().manual_seed(seed)
    inputs = torch.randn(tokens, 12, generator=random) @ torch.randn(12, columns, generator=random)
    return (inputs + torch.randn(tokens, columns, generator=random)) * (
        torch.randn(columns, generator=random) / 2
    ).exp()


def errors(weights, *arguments, **options):
    return torch.from_numpy(quantize(weights, *arguments, **options).quantized.weights()) - weights


@every_format
@pytest.mark.parametrize("seed", range(2))
def test_the_kernel_equals_its_twin(number_format, seed):
    chunk, grid = twins.rounding_chunk(128, 96, number_format, seed, masked=seed and number_format.holds_zeros)
    expected = twins.round_chunk(chunk, grid)
    kernels.round_chunk(chunk, grid, threads=1 + seed)
    twins.require_same_rounding(chunk, *expected)


@every_format
def test_each_format_has_the_noise_that_it_states(number_format):
    weights = levels.sample_weights(64)
    assert levels.noise(number_format, weights) == pytest.approx(number_format.noise, rel=0.05)  # of a smaller sample
    rounded = quantize(weights[:4], number_format).quantized
    by_group = np.array(number_format.usable_levels) * rounded.scales[..., None]
    if rounded.offsets is not None:
        by_group -= rounded.offsets[..., None]
    nearest = abs(by_group.repeat(number_format.group_size, 1) - weights[:4, :, None].numpy()).min(-1)
    np.testing.assert_allclose(abs(rounded.weights() - weights[:4].numpy()), nearest, atol=1e-5)


@pytest.mark.parametrize("columns", [40, 200, 576, 768])
def test_the_loss_is_that_of_the_damped_hessian(columns):
    inputs = correlated_inputs(900, columns)
    hessian = factored(inputs.T @ inputs, len(inputs))
    matrix = inputs.T @ inputs / len(inputs) / (1 + 2 * DAMPING * math.sqrt(columns / len(inputs)))
    matrix.diagonal().copy_(hessian.energy)
    weights = torch.randn(24, columns, generator=torch.Generator().manual_seed(1))
    factors = torch.logspace(-0.2, 0.2, columns).bfloat16().float()
    rounded = quantize(weights, UNEVEN4, hessian, factors)
    error = torch.from_numpy(rounded.quantized.weights()) - weights
    torch.testing.assert_close(rounded.losses, (error @ matrix * error).sum(1), rtol=0.02, atol=0)  # bf16's rounding
    assert hessian.output_energy(error) == pytest.approx(rounded.losses.sum().item(), rel=0.02)


@pytest.mark.parametrize("number_format", [INT4, INT8], ids=lambda row: row.name)
def test_the_solver_keeps_the_mask_and_beats_rounding_on_held_out_inputs(number_format):
    inputs, held_out = correlated_inputs(4000, 200).split(2000)
    weights = twins.select(torch.randn(24, 200, generator=torch.Generator().manual_seed(1)), 2, 4)
    weights[3], weights[:, 64:72] = 0, 0
    solved = errors(weights, number_format, factored(inputs.T @ inputs, 2000), mask=weights != 0)
    assert (held_out @ solved.T).norm() < 0.7 * (held_out @ errors(weights, number_format).T).norm()
    assert not solved[weights == 0].any()


def test_loud_columns_make_up_for_each_other():
    inputs = correlated_inputs(2000, 512)
    loud = torch.zeros(20, 512)
    loud[:, 5::13] = torch.logspace(3.5, 0.5, 39)
    weights = torch.randn(64, 512, generator=torch.Generator().manual_seed(1))
    apart = errors(weights, Q4_K, factored(inputs.T @ inputs, 2000, loud))
    together = errors(weights, Q4_K, factored(inputs.T @ inputs + loud.T @ loud, 2020))
    assert (loud @ apart.T).norm() < 0.8 * (loud @ together.T).norm()
    assert (loud @ apart.T).norm() < 0.02 * (loud @ errors(weights, Q4_K).T).norm()


def test_first_and_loud_tokens_are_set_apart(tmp_path):
    """Their inputs are added undamped, so only the ordinary tokens' energy is raised by the damping."""
    network = Network(Checkpoint(tiny.make_model(tmp_path / "source")))
    streamer = Streamer(network, torch.randint(256, (40, 64), generator=torch.Generator().manual_seed(0)))
    FisherSums(streamer).save(tmp_path / "fisher.part")
    down = network.layers(0)[-1]
    up = network.layers(0)[-2]

    def energy(positions):
        with network.loaded(0):
            product = up.product
            gains = torch.ones(64, up.shape[0])
            gains[positions, 7] = 1e4
            up.product = lambda inputs: product(inputs) * gains.repeat(len(inputs) // 64, 1)
            found = gather_block(streamer, 0, streamer.embed(), Fisher(tmp_path / "fisher.part"))
            return next(shared.hessian for shared in found if shared.layers == [down])

    for positions in ([0], [9]):
        hessian = energy(positions)
        assert hessian.order[0] == 7 and hessian.energy[7] > 1e4 * hessian.energy.median()
        torch.testing.assert_close(hessian.energy[8:], energy([]).energy[8:], rtol=0.1, atol=0)


@pytest.mark.parametrize("size", [1e-3, 5e-4])
@pytest.mark.parametrize("name", ["IQ4_XS", "Q6_K"])
def test_small_weights_lose_no_more_than_large_ones(name, size):
    """Their steps are subnormal in fp16, after the next layer's factors are folded in."""
    weights = levels.sample_weights(32)
    limits = ScaleLimits(in_fp16=True, gains=torch.linspace(0.5, 2, 32).bfloat16().float())
    assert errors(size * weights, FORMATS[name], limits=limits).square().mean() < 1.1 * size**2 * FORMATS[name].noise


@pytest.mark.parametrize("number_format", [INT4, Q4_K, Q8_0], ids=lambda row: row.name)
def test_zeros_stay_zeros_beside_rows_of_any_size(number_format):
    weights = levels.sample_weights(4) * torch.tensor([0, 1e-21, 1e-38, 1])[:, None]
    inputs = correlated_inputs(300, 1024)
    for hessian in (factored(inputs.T @ inputs, 300), factored(torch.zeros(1024, 1024), 300), None):
        error = errors(weights, number_format, hessian, limits=ScaleLimits(in_fp16=number_format != INT4))
        assert (error.abs().amax(1) <= weights.abs().amax(1)).all()
