"""The CPU kernels against their torch twins, on seeded random shapes."""

import random
import sys

import numpy as np
import pytest
import tiny
import torch
import twins

from tensorbit import kernels
from tensorbit.cpu import processor, program
from tensorbit.dtypes import bits, to_numpy
from tensorbit.encodings import Entry, Integer, Sparse
from tensorbit.pattern import Operand, Pattern
from tensorbit.quantized import Quantized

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
    torch.testing.assert_close((target, errors), expected, atol=1e-4, rtol=1e-4)  # the kernel fuses its products


# Each compiles a kernel, so only 2:4 takes every type. The others have rows of each length that is read in its own way.
FLOAT_KERNELS = [
    *((Pattern(2, 4), dtype) for dtype in twins.DTYPES),
    *((Pattern(*pattern), "bf16") for pattern in [(1, 2), (4, 8), (3, 7), (8, 16), (16, 32)]),
    *((Pattern(*pattern), "fp16") for pattern in [(1, 4), (9, 10)]),
    (Pattern(3, 4), "fp32"),
]


@pytest.mark.parametrize("pattern, dtype", FLOAT_KERNELS, ids=str)
def test_products(pattern, dtype):
    for seed, (rows, columns) in enumerate(shapes(pattern)):
        weights = twins.select(twins.awkward(rows, columns, dtype), *pattern)
        inputs = twins.awkward(1 + seed * 2, columns, "fp32", seed)
        expected, dense = inputs.double() @ weights.double().T, np.empty((len(inputs), rows), np.float32)
        packed = kernels.multiply(inputs, kernels.pack(weights, pattern, dtype), threads=1 + seed % 3)
        program.multiply(inputs.numpy(), Operand(weights.shape[1], dtype, to_numpy(weights)), dense, threads=2)
        for actual in (packed, torch.from_numpy(dense)):
            torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=1e-5)  # sums in fp32, against fp64
        sparse = Sparse.of(Entry((rows, columns), dtype, pattern), kernels.pack(to_numpy(weights), pattern, dtype))
        first = rows // 2
        actual = sparse.product(first, rows, 1)(inputs)
        torch.testing.assert_close(actual.double(), expected[:, first:], atol=1e-4, rtol=1e-5)
        assert torch.equal(actual[-1:], sparse.product(first, rows, 1)(inputs[-1:]))  # whatever its batch


def check_integer_products(row, pattern):
    for seed, (rows, columns) in enumerate(shapes(pattern or Pattern(1, 5))):
        encoded, weights = twins.integers(rows, columns, row, pattern, seed)
        assert encoded.fault() is None and np.array_equal(encoded.decode().view(np.float32), weights)
        inputs = twins.off_the_ties(1 + seed * 3, encoded, seed)
        first = rows // 2
        expected = twins.integer_product(inputs, weights, encoded)[:, first:]
        actual = encoded.product(first, rows, 1 + seed % 3)(inputs)
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()  # the groups are added up in fp32
        assert torch.equal(actual[-1:], encoded.product(first, rows, 1)(inputs[-1:]))  # whatever its batch
        inputs[0, -1] = torch.nan
        assert encoded.product(0, rows, 1)(inputs)[0].isnan().all()


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize("pattern", [None, Pattern(2, 4), Pattern(1, 3), Pattern(6, 8)], ids=str)
def test_products_of_integers(pattern, name):
    check_integer_products(twins.NUMBER_FORMATS[name], pattern)


@pytest.mark.parametrize("tokens", [9, 57, 64, 65, 73, 130])  # whole passes, and a lone token after some groups
@pytest.mark.parametrize("pattern", [None, Pattern(2, 4)], ids=str)
def test_products_of_many_tokens_equal_those_of_each_alone(pattern, tokens):
    encoded, _ = twins.integers(150, 136, twins.NUMBER_FORMATS["int4"], pattern)
    inputs = twins.off_the_ties(tokens, encoded)
    multiply = encoded.product(0, 150, 1)
    assert torch.equal(multiply(inputs), torch.cat([multiply(row) for row in inputs.split(1)]))


@pytest.mark.slow  # each compiles kernels of its own
@pytest.mark.parametrize("name", sorted({*twins.KERNEL_FORMATS} - {"int4", "int8"}))
@pytest.mark.parametrize("pattern", [None, Pattern(2, 4)], ids=str)
def test_every_kind_of_number_format(pattern, name):
    check_integer_products(twins.NUMBER_FORMATS[name], pattern)


@pytest.mark.parametrize(
    "name, pattern", [("test-table5", None), ("iq4_nl", Pattern(2, 4)), ("test-narrow5", None)], ids=str
)
def test_products_of_tables_and_bit_planes(name, pattern):
    check_integer_products(twins.NUMBER_FORMATS[name], pattern)


@pytest.mark.parametrize(
    "name, pattern",
    [
        *((name, None) for name in ("int4", "int8", "test-narrow4-group32", "test-narrow5")),
        *((name, Pattern(2, 4)) for name in ("int4", "int6", "int8")),
    ],
    ids=str,
)
def test_products_of_the_largest_integers_do_not_saturate(name, pattern):
    row = twins.NUMBER_FORMATS[name]
    mask = np.tile([True, not pattern], (2, 32))
    levels = np.array([[row.levels[0]], [row.levels[-1]]], np.int8) * mask
    ones = np.ones((2, 64), np.float32)
    entry = Entry((2, 64), "fp32", pattern=pattern, number_format=row)
    matrix = Integer.of(entry, Quantized(row, levels, ones[:, : 64 // row.group_size], ones[0]), mask)
    inputs = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    torch.testing.assert_close(matrix.product(0, 2, 1)(inputs), inputs @ torch.from_numpy(levels).float().T)


@pytest.mark.slow
def test_a_second_process_compiles_no_product(tmp_path):
    script = (
        "from tensorbit.cpu.integers import product_kernel; from tensorbit.pattern import Packing\n"
        "print(*(product_kernel(Packing(2, table, 64, False)).compiled.cache_hits for table in [(), (-9, 0, 5, 7)]))"
    )
    for hits in ("0 0", "1 1"):
        assert (
            tiny.call([sys.executable, "-c", script], tiny.ROOT, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == hits
        )


def test_products_keep_every_fp16_value():
    finite = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weights = torch.zeros(63488, 4, dtype=torch.float16)
    weights[:, 2] = finite[finite.isfinite()]
    actual = kernels.multiply(torch.ones(1, 4), kernels.pack(weights, Pattern(2, 4), "fp16"))
    assert torch.equal(actual[0], weights[:, 2].float())


@pytest.mark.slow
@pytest.mark.parametrize(
    "cpu, features", [("generic", ""), ("haswell", "+avx,+avx2,+fma,+f16c")], ids=["portable", "avx2"]
)
def test_other_processors(cpu, features):
    if features and not torch.cpu.get_capabilities().get("avx512_f"):
        pytest.skip("without AVX-512, the other tests run the AVX2 form, or nothing can")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "test_products"]
    tiny.call(command, tiny.ROOT, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)  # pytest fails if it runs nothing


@pytest.mark.slow
def test_the_avx512_form_compiles(tmp_path):
    """On any x86 processor, since it is never run."""
    script = (
        "from tensorbit.cpu.integers import product_kernel; from tensorbit.pattern import Packing\n"
        "for packing in Packing(5, tuple(range(32)), 64, False), Packing(6, (), 32, True):\n"
        "    assembly = product_kernel(packing).compiled._library.get_asm_str()\n"
        "    assert 'vpdpbusd' in assembly and 'vpshufb' in assembly and 'zmm' in assembly"
    )
    target = {"NUMBA_CPU_NAME": "cascadelake", "NUMBA_CPU_FEATURES": "+avx2,+avx512f,+avx512bw,+avx512vnni"}
    tiny.call([sys.executable, "-c", script], tiny.ROOT, NUMBA_CACHE_DIR=str(tmp_path), **target)


@pytest.mark.slow
def test_the_avx512_form_is_right_when_emulated(tmp_path):
    tiny.call([sys.executable, tiny.ROOT / "tests/emulated_vnni.py"], tiny.ROOT, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    "triple, features, kernels",
    [
        ("x86_64-unknown-linux-gnu", "+avx2,+avx512f,+avx512bw,+avx512vnni", "AVX-512 VNNI"),
        ("x86_64-unknown-linux-gnu", "+avx2,+avx512f,+avx512bw,-avx512vnni", "AVX-512"),
        ("x86_64-apple-darwin21", "+avx2,-avx512f", "AVX2"),
        ("x86_64-unknown-linux-gnu", "", "portable"),
        ("arm64-apple-darwin24", "+dotprod", "NEON with sdot"),
        ("aarch64-unknown-linux-gnu", "+neon", "NEON without sdot"),
    ],
)
def test_the_kernels_follow_the_processor(triple, features, kernels):
    assert processor.describe(triple, features).kernels == kernels


@pytest.mark.slow
def test_only_the_first_run_says_that_it_compiles(tmp_path):
    command = tiny.BIN / "tb-run", "--mock", "--max-tokens", 2
    first, second = (tiny.call(command, tiny.ROOT, NUMBA_CACHE_DIR=str(tmp_path)).stderr for _ in range(2))
    assert first.count("Compiling") == 1 and "Compiling" not in second
    assert not list(tmp_path.rglob("integers.*"))  # which a model of floats does not need
