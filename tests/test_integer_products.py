"""Distillation's products in 16-bit integers, against torch's in float64."""

import random

import pytest
import torch
from torch.nn import functional

from tensorbit.compress.distill import products
from tensorbit.compress.distill.products import multiply, to_int16

LAYOUTS = (
    lambda x: x,
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: functional.pad(x, (1, 2), value=torch.nan)[:, 1:-2],
)


def product(left, right):
    return multiply(to_int16(left), to_int16(right))


def assert_near(found, left, right):
    """Allow a share of the most that such rows could give. Integers of about 12 bits are each off by about 1e-4."""
    left, right = left.double(), right.double()
    assert found.shape == (len(left), len(right))
    assert ((found - left @ right.T).abs() <= 2e-4 * left.norm(dim=1)[:, None] * right.norm(dim=1)).all()


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_layout_and_scale(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    columns = draw.choice([0, 1, 7, 16, 383, 384, 385, 769, 1536])
    left, right = (
        torch.randn(rows, columns, generator=generator) * 10 ** (16 * torch.rand(rows, 1, generator=generator) - 8)
        for rows in draw.choices([0, 1, 15, 16, 17, 65, 200], [1, 2, 2, 2, 2, 4, 4], k=2)
    )
    assert_near(product(draw.choice(LAYOUTS)(left), draw.choice(LAYOUTS)(right)), left, right)


def test_the_largest_sums_do_not_wrap():
    rows = torch.cat([torch.ones(1, 384), torch.eye(384)[:16], torch.ones(384, 384).tril()[:16], torch.zeros(1, 384)])
    rows = torch.cat([rows, -rows]).double()
    # Equal values all round the same way, so their errors add up. A sum that wrapped would be off by all of itself.
    torch.testing.assert_close(product(rows.float(), rows.float()).double(), rows @ rows.T, rtol=1e-3, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_own_row(value):
    left = torch.ones(20, 500)
    left[3, 450] = value
    assert product(left, torch.ones(5, 500)).isfinite().all(1).tolist() == [row != 3 for row in range(20)]


def test_threads_change_no_bit(monkeypatch):
    left = torch.randn(300, 900)
    right = torch.randn(500, 900)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(product(left, right))
    assert torch.equal(*results)


@pytest.mark.parametrize("tokens", [0, 21])
def test_gradients_are_torch_s(tokens, monkeypatch):
    """An expert may get no token."""
    monkeypatch.setattr(products, "only_avx2", lambda: True)
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, tokens, 400), (170, 400), (170,))]
    gradient = torch.randn(2, tokens, 170)

    def results(out, count):
        return out, *torch.autograd.grad(out, given[:count], gradient)

    found = *results(products.linear(*given), 3), *results(products.frozen_linear(given[1].detach())(given[0]), 1)
    wanted = *results(functional.linear(*given), 3), *results(functional.linear(*given[:2]), 1)
    assert torch.equal(found[0], wanted[0]) == (tokens == 0)
    for actual, expected in zip(found, wanted, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 5e-4 * expected.norm()  # both operands are rounded to about 12 bits
