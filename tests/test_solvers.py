"""The solvers against brute force and against their objectives, in fp64."""

import itertools

import pytest
import tiny
import torch
import twins

from tensorbit.compress import cholesky, smoothing, solvers
from tensorbit.errors import TensorbitError
from tensorbit.pattern import Pattern

PATTERN = Pattern(2, 4)


def correlated(tokens, width, seed):
    random = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=random) * torch.rand(width, generator=random).exp()
    return torch.randn(tokens, width, generator=random) @ mixing


def layer(rows, width, damping=0.1, seed=0):
    """A problem, and each row's  ||y - X w||^2 + damping ||(w - w0) D||^2  as one least-squares system."""
    x, weight = correlated(200, width, seed), correlated(rows, width, seed + 1)
    y = (x + 0.1 * correlated(200, width, seed + 2)) @ weight.T
    ridge = torch.diag(damping**0.5 * x.norm(dim=0))
    system = torch.cat([x, ridge]).double(), torch.cat([y, ridge @ weight.T]).double()
    optimum = solvers.repaired(weight, x.T @ x, y.T @ x, damping)
    return solvers.pose(optimum, x.T @ x, damping), system, weight


def loss(system, weights):
    return (system[0] @ weights.double().T - system[1]).square().sum(0)


def best_on(system, support, row):
    inputs, wanted = system[0][:, support], system[1][:, row : row + 1]
    return (inputs @ torch.linalg.lstsq(inputs, wanted).solution - wanted).square().sum()


def test_the_posed_target_is_the_unconstrained_optimum():
    problem, system, _ = layer(5, 12)
    optimum = torch.linalg.lstsq(*system).solution.T
    # It is solved in fp32, whose rounding the Hessian's condition number magnifies.
    torch.testing.assert_close((problem.target / problem.scale).double(), optimum, atol=1e-3, rtol=1e-3)


def test_against_every_mask():
    problem, system, weight = layer(48, 8)
    supports = [[*a, *(4 + i for i in b)] for a, b in itertools.product(itertools.combinations(range(4), 2), repeat=2)]
    optimum = sum(min(best_on(system, support, row) for support in supports) for row in range(48))
    iterative, one_shot = (
        loss(system, solve(problem, PATTERN).weights).sum() for solve in (solvers.admm, solvers.obs_sweep)
    )
    assert optimum <= iterative < 1.25 * optimum  # ADMM is a heuristic: it finds a good mask, not the best
    assert iterative < one_shot < loss(system, twins.select(weight, 2, 4)).sum()


@pytest.mark.parametrize("pattern", [PATTERN, Pattern(1, 3), Pattern(4, 8), Pattern(5, 24)], ids=str)
def test_iterative_is_nearly_optimal_on_its_support(pattern):
    problem, system, _ = layer(6, 48, damping=0.3)
    weights, mask = solvers.admm(problem, pattern)
    assert (mask.view(-1, pattern.m).sum(1) == pattern.n).all() and torch.equal(mask, weights != 0)
    exact = torch.stack([best_on(system, weights[row] != 0, row) for row in range(6)])
    assert loss(system, weights).sum() < 1.08 * exact.sum()  # more steps would gain nothing on held-out text


def test_the_blocked_sweep_equals_one_plain_sweep():
    problem, _, _ = layer(7, 300)
    upper = torch.linalg.cholesky(torch.linalg.inv(problem.hessian.double()), upper=True)
    expected = twins.sweep(problem.target.double(), upper, 2, 4)[0] / problem.scale
    # fp32's rounding builds up over 300 columns. Another mask would differ by whole weights, of about 30.
    torch.testing.assert_close(solvers.obs_sweep(problem, PATTERN).weights.double(), expected, atol=1e-2, rtol=1e-3)


def test_restored_rows_give_outputs_of_the_dense_size():
    x, weight = correlated(200, 16, 0), correlated(9, 16, 1)
    weight[0] = 0
    pruned, mask = solvers.admm(solvers.pose(weight, x.T @ x, 0.3), PATTERN)
    assert mask[0].sum() == 8  # a row of zeros has a mask too
    restored = solvers.restore_energy(pruned, weight, x.T @ x)
    dense, before, after = ((x @ matrix.T).norm(dim=0) for matrix in (weight, pruned, restored))
    assert before.sum() < 0.98 * dense.sum()  # so that the check below cannot pass with nothing restored
    torch.testing.assert_close(after, dense, rtol=1e-2, atol=0)  # the energies may be taken in bf16, of 8 bits
    assert torch.equal(restored != 0, pruned != 0)


def test_a_metric_moves_error_to_where_it_costs_less():
    problem, _, _ = layer(32, 32)
    gradients = correlated(100, 32, 5)
    metric = gradients.T @ gradients

    def harm(weights):
        error = weights * problem.scale - problem.target
        return (metric @ error @ problem.hessian * error).sum()

    weighted = solvers.weighted_admm(problem, PATTERN, [metric]).weights
    assert (weighted != 0).view(-1, 4).sum(1).max() == 2
    assert harm(weighted) < 0.9 * harm(solvers.admm(problem, PATTERN).weights)  # a gain well beyond any rounding


@pytest.mark.parametrize("solve", [solvers.admm, solvers.obs_sweep])
def test_duplicate_and_dead_channels(solve):
    x, weight = correlated(200, 8, 0), correlated(16, 8, 1)
    x[:, 1], x[:, 2], x[:, 4], x[:, 5] = x[:, 0], x[:, 0], 0, 0
    weights = solve(solvers.pose(weight, x.T @ x, 0.01), PATTERN).weights
    assert weights.isfinite().all() and not weights[:, 4:6].any()
    # Two weights are enough for each group here, which a solver that fell back to the identity would miss.
    assert (x @ (weights - weight).T).norm() < 0.3 * (x @ (twins.select(weight, 2, 4) - weight).T).norm()


@pytest.mark.slow
def test_each_strategy_loses_less_than_magnitude(llama, tmp_path):
    run = tiny.run_jobs(llama, tmp_path, "evaluate", method="magnitude", evaluation_samples=16)
    crude = run.record("evaluate", "quality.json")["kl_divergence"]
    for strategy in ("OneShot", "Iterative", "BlockOBS"):
        settings = {"strategy": strategy, "calibration_samples": 64, "evaluation_samples": 16}
        run = tiny.run_jobs(llama, tmp_path, "evaluate", **settings)
        assert run.record("evaluate", "quality.json")["kl_divergence"] < crude


def correlated_inputs(tokens, width, seed):
    """A few strong directions, over noise of its own in each input."""
    directions = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, 8, generator=random) @ directions / 3 + torch.randn(tokens, width, generator=random)


def test_the_low_rank_step_is_near_the_exact_one():
    inputs = correlated_inputs(20000, 128, seed=1)
    hessian = solvers.pose(torch.ones(1, 128), inputs.T @ inputs, 0.3).hessian
    step = torch.randn(4, 128, generator=torch.Generator().manual_seed(2))
    exact = 0.3 * torch.linalg.solve(hessian + 0.3 * torch.eye(128), step.T).T
    assert (smoothing.low_rank_smoother(hessian, 0.3)(step) - exact).norm() < 0.1 * exact.norm()


def test_the_low_rank_model_of_a_wide_layer_with_few_tokens_loses_little(monkeypatch):
    tokens = 160
    inputs, held_out = correlated_inputs(tokens, 128, seed=1), correlated_inputs(4000, 128, seed=2)
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(3))
    problem = solvers.pose(weight, inputs.T @ inputs, 0.3, tokens)

    def held_out_error():
        return (held_out @ (solvers.admm(problem, Pattern(2, 4)).weights - weight).T).square().sum()

    usual = held_out_error()
    monkeypatch.setattr(solvers, "WIDE_INPUTS", 128)
    assert usual != held_out_error() < 1.05 * usual


@pytest.mark.parametrize("width", [5, 16, 17, 70])
def test_factoring_in_panels_gives_torch_s_results(width, monkeypatch):
    monkeypatch.setattr(cholesky, "PANEL", 16)
    inputs = torch.randn(200, width, generator=torch.Generator().manual_seed(width))
    matrix, rows = inputs.T @ inputs, inputs[:9]
    lower = cholesky.cholesky(matrix)
    torch.testing.assert_close(lower, torch.linalg.cholesky(matrix), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(cholesky.divide(rows, lower) @ matrix, rows, atol=1e-4, rtol=1e-4)
    matrix[-1, -1] = 0
    with pytest.raises(TensorbitError, match="Raise damping"):
        cholesky.cholesky(matrix)
