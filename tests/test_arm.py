"""The kernels on aarch64, under qemu. `make test-arm` prepares the emulated Python, and runs these."""

import json
import re
import shutil

import numpy as np
import on_arm
import pytest
import tiny
import torch
import twins

from tensorbit import kernels
from tensorbit.dtypes import to_numpy
from tensorbit.encodings import Dense, Entry, Sparse
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Pattern

pytestmark = pytest.mark.arm

ARM_ROOT = tiny.ROOT / ".peers/arm"
GRAVITON_2 = "neoverse-n1"
WITHOUT_SDOT = "cortex-a72"
TWO_OF_FOUR = Pattern(2, 4)
ROWS, COLUMNS, TOKENS = 19, 144, 13  # each leaves a rest, and the tokens leave one alone
MOST_TILE_INSTRUCTIONS = 350
ASCII_TOKENS = 94  # the tiny tokenizer starts with the characters from "!" to "~"


def emulate(cpu, *arguments, **environment):
    """The processor's features are not given, so the kernels must find them."""
    command = ["qemu-aarch64", "-cpu", cpu, "-L", ARM_ROOT, ARM_ROOT / "usr/bin/python3", *arguments]
    path = f"{ARM_ROOT / 'wheels'}:{tiny.ROOT}"
    return tiny.call(
        command, tiny.ROOT, timeout=1800, PYTHONPATH=path, PYTHONHOME=str(ARM_ROOT / "usr"), **environment
    ).stdout


def integer_case(name, pattern):
    encoded, weights = twins.integers(ROWS, COLUMNS, twins.NUMBER_FORMATS[name], pattern)
    inputs = twins.off_the_ties(9, encoded)
    return encoded, inputs, twins.integer_product(inputs, weights, encoded)


def float_case(dtype, pattern):
    weights = twins.awkward(ROWS, COLUMNS, dtype)
    entry = Entry((ROWS, COLUMNS), dtype, pattern)
    if pattern:
        weights = twins.select(weights, *pattern)
        encoded = Sparse.of(entry, kernels.pack(to_numpy(weights), pattern, dtype))
    else:
        encoded = Dense.encode(entry, weights)
    inputs = twins.awkward(TOKENS, COLUMNS, "fp32", seed=1)
    return encoded, inputs, inputs.double() @ weights.double().T


def check_products(cpu, cases, folder):
    """Returns the name of the kernels that ran."""
    cases = {str(index): case for index, case in enumerate(cases)}
    with write_container(folder / "matrices.tbm", {}) as writer:
        for name, (encoded, _, _) in cases.items():
            writer.add(name, encoded)
    np.savez(folder / "inputs.npz", **{name: inputs.numpy() for name, (_, inputs, _) in cases.items()})
    printed = emulate(cpu, on_arm.__file__, "multiply", folder)
    outputs = np.load(folder / "outputs.npz")
    for name, (encoded, _, expected) in cases.items():
        error = (torch.from_numpy(outputs[name]) - expected).abs().max()
        assert error <= 1e-5 * expected.abs().max(), encoded.entry  # sums in fp32, against fp64
    return json.loads(printed)


@pytest.mark.parametrize("pattern", [None, TWO_OF_FOUR], ids=str)
def test_products_of_every_width(pattern, tmp_path):
    names = "uneven3", "int4", "iq4_nl", "uneven5", "int6", "int8"
    assert check_products(GRAVITON_2, [integer_case(name, pattern) for name in names], tmp_path) == "NEON with sdot"


def test_products_of_floats(tmp_path):
    kinds = ("bf16", None), ("bf16", TWO_OF_FOUR), ("fp16", Pattern(4, 8)), ("bf16", Pattern(8, 16))
    check_products(GRAVITON_2, [float_case(*kind) for kind in kinds], tmp_path)


def test_a_processor_without_sdot_falls_back(tmp_path):
    assert check_products(WITHOUT_SDOT, [integer_case("uneven4", TWO_OF_FOUR)], tmp_path) == "NEON without sdot"


def write_only_ascii(model):
    """Other bytes could all decode to U+FFFD, and then equal texts would not prove equal tokens."""
    model.lm_head.weight[ASCII_TOKENS:] = 0


def test_the_same_tokens_as_here(tmp_path):
    source = tiny.make_model(tmp_path / "source", edit=write_only_ascii, tie_word_embeddings=False)
    shutil.copy(tiny.compress(source, tmp_path / "results", method="magnitude", bits=4), tmp_path)
    text = json.loads(emulate(GRAVITON_2, on_arm.__file__, "generate", tmp_path))
    assert text == on_arm.generate(tmp_path)
    assert text.isascii()
    assert len(set(text)) > 3


def test_the_dense_4_bit_tile_is_short(tmp_path):
    """Its loop multiplies one token by 16 rows of 64 columns, which takes 64 sdot."""
    script = (
        "from tensorbit.cpu.integers import product_kernel; from tensorbit.pattern import Packing\n"
        "print(product_kernel(Packing(4, (), 64, False)).compiled._library.get_asm_str())"
    )
    assembly = emulate(GRAVITON_2, "-c", script, NUMBA_CACHE_DIR=str(tmp_path))
    loops = [re.findall(r"^\t(\w+)", block, re.MULTILINE) for block in re.split(r"\n\.LBB\w+:", assembly)]
    lengths = [len(loop) for loop in loops if loop.count("sdot") == 64]
    print(f"{lengths} instructions")
    assert lengths and max(lengths) <= MOST_TILE_INSTRUCTIONS
