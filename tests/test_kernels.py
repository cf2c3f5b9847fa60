"""The CPU kernels against their torch twins, on seeded random shapes."""

import random
import sys

import numpy as np
import pytest
import tiny
import torch
import twins

from tensorbit import kernels
from tensorbit.cpu import program
from tensorbit.dtypes import bits, to_numpy
from tensorbit.pattern import Operand, Pattern

PATTERNS = [Pattern(*p) for p in [(2, 4), (1, 2), (1, 4), (3, 4), (2, 3), (4, 8), (3, 7), (8, 16), (16, 32), (31, 32)]]


def shapes(pattern, count=6):
    choose = random.Random(str(pattern)).randint
    return [(1, pattern.m), *((choose(1, 50), pattern.m * choose(1, 40)) for _ in range(count))]


@pytest.mark.parametrize("dtype", twins.DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_select_pack_unpack_and_check(pattern, dtype):
    for shape in shapes(pattern):
        weights = twins.awkward(*shape, dtype)
        expected = twins.select(weights, *pattern)
        assert torch.equal(bits(kernels.select(weights, pattern)), bits(expected))
        assert torch.equal(kernels.unpack(kernels.pack(weights, pattern, dtype)), bits(expected))
        assert torch.equal(kernels.unpack(kernels.pack(expected, pattern, dtype)), bits(expected))
        assert kernels.check(expected, pattern, dtype) == (0, 0)
        weights[-1, -1], weights[0, 0] = torch.nan, -torch.inf
        crowded = ((weights != 0).view(-1, pattern.m).sum(1) > pattern.n).sum()
        assert kernels.check(weights, pattern, dtype) == (crowded, 2)


def test_every_order_of_four_values():
    weights = torch.cartesian_prod(*[torch.tensor([0.0, 1, -1, 2, 3])] * 4).view(1, -1)
    assert torch.equal(kernels.select(weights, Pattern(2, 4)), twins.select(weights, 2, 4))


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_project_and_sweep(pattern):
    step, target, dual = (twins.awkward(19, 3 * pattern.m, "fp32", seed) for seed in range(3))
    expected, sparse = twins.project(step, target, 0.5, *pattern, dual), torch.empty_like(step)
    kernels.project(step, target, 0.5, pattern, sparse, dual)
    torch.testing.assert_close((step, sparse, dual), expected)

    factor = twins.upper_factor(target.shape[1])
    expected = twins.sweep(target, factor, *pattern)
    errors = kernels.sweep(target, factor, pattern)
    torch.testing.assert_close((target, errors), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", twins.DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_products(pattern, dtype):
    for seed, (rows, columns) in enumerate(shapes(pattern)):
        weights = twins.select(twins.awkward(rows, columns, dtype), *pattern)
        inputs = twins.awkward(1 + seed * 2, columns, "fp32", seed)
        expected, dense = inputs.double() @ weights.double().T, np.empty((len(inputs), rows), np.float32)
        packed = kernels.multiply(inputs, kernels.pack(weights, pattern, dtype), threads=1 + seed % 3)
        program.multiply(inputs.numpy(), Operand(weights.shape[1], dtype, to_numpy(weights)), dense, threads=2)
        for ours in (packed, torch.from_numpy(dense)):
            torch.testing.assert_close(ours.double(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("pattern", [None, Pattern(2, 4), Pattern(1, 3), Pattern(6, 8)], ids=str)
def test_products_of_integers(pattern, width):
    for seed, (rows, columns) in enumerate(shapes(pattern or Pattern(1, 5))):
        encoded, weights = twins.integers(rows, columns, width, pattern, seed)
        assert encoded.fault() is None and np.array_equal(encoded.decode().view(np.float32), weights)
        inputs, first = twins.off_the_ties(1 + seed * 3, encoded, seed), rows // 2
        expected = twins.integer_product(inputs, weights, encoded)[:, first:]
        ours = encoded.product(first, rows, 1 + seed % 3)(inputs)
        assert (ours - expected).abs().max() <= 1e-5 * expected.abs().max()
        assert torch.equal(ours[-1:], encoded.product(first, rows, 1)(inputs[-1:]))  # whatever its batch
        inputs[0, -1] = torch.nan
        assert encoded.product(0, rows, 1)(inputs)[0].isnan().all()


def test_products_keep_every_fp16_value():
    finite = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weights = torch.zeros(63488, 4, dtype=torch.float16)
    weights[:, 2] = finite[finite.isfinite()]
    ours = kernels.multiply(torch.ones(1, 4), kernels.pack(weights, Pattern(2, 4), "fp16"))
    assert torch.equal(ours[0], weights[:, 2].float())


@pytest.mark.parametrize(
    "cpu, features", [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")], ids=["portable", "avx2"]
)
def test_other_processors(cpu, features):
    if features and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("this processor has no AVX2")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "test_products"]
    assert "39 passed" in tiny.call(command, tiny.ROOT, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features).stdout
