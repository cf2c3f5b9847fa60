"""tb-run beside llama.cpp on the dense model."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import (
    BIN,
    SMOLLM_LARGE,
    WORK,
    machine,
    measure,
    model_folder,
    peer,
    planned,
    print_table,
    probe,
    workflow,
)
from tensorbit.formats.container import Container
from tensorbit.formats.llama import Shape

PEER = peer("llama-cpp")
PROMPT = 16
TOKENS = 128
PROMPTS = 256, 4096
TOKENS_AFTER = 32  # each of those prompts
FOUR_BIT_TYPES = "Q4_0", "Q4_K_M", "IQ4_XS"  # which is llama.cpp's fastest depends on the phase and the processor
PREFILL, DECODE = range(2)  # the speeds that a contender gives
Row = tuple[str, str, str, str]


class Recipe(NamedTuple):
    sparsity: str
    bits: int


SPARSE_4 = Recipe("2:4", 4)
DENSE_4 = Recipe("none", 4)
SPARSE_8 = Recipe("2:4", 8)
SPARSE_16 = Recipe("2:4", 16)


def medians(timings: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, Any]:
    """Return the median of each timing. They take turns, so that a slow minute of the machine hits them all."""
    results = [[timing() for timing in timings.values()] for _ in range(rounds)]
    return {key: np.median(column, 0) for key, column in zip(timings, zip(*results, strict=True), strict=True)}


def contender(file: Path, threads: int, prompt: int = PROMPT, tokens: int = TOKENS) -> Callable[[], list[float]]:
    """Return a function that measures tokens a second: of the prompt, and of decoding."""
    if file.suffix == ".gguf":
        return partial(probe, "peers.llama_cpp", "speed", file, threads, prompt, tokens, python=PEER)
    return partial(probe, "timings", "speed", threads, file, prompt, tokens)


def our_file(source: Path, recipe: Recipe, threads: int) -> Path:
    """Make a container by magnitude and by rounding to nearest, since speed ignores the values."""
    results = WORK / "decode" / source.name
    workflow(results, "merge", threads, model=source, method="magnitude", **recipe._asdict())
    return planned(results, "merge")[0] / "model.tbm"


def gguf_files(source: Path, kinds: Sequence[str]) -> dict[str, Path]:
    """Make llama.cpp's files of these types, and of bf16, without an importance matrix."""
    files = probe("peers.llama_cpp", "convert", source, WORK / "gguf" / source.name, *kinds, python=PEER)
    return {kind: Path(file) for kind, file in files.items()}


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def _row(label: str, value: float, baseline: float, digits: int = 0) -> Row:
    return label, f"{value:.{digits}f}", f"{baseline:.{digits}f}", f"{value / baseline:.2f}"


def _four_bit_rows(source: Path, prompts: Sequence[int], threads: int, rounds: int) -> Iterator[list[str]]:
    """Yield a row for each phase and prompt. Our speeds are also given as multiples of the fastest type's."""
    ours = {recipe: our_file(source, recipe, threads) for recipe in (DENSE_4, SPARSE_4)}
    theirs = gguf_files(source, FOUR_BIT_TYPES)
    files: dict[Recipe | str, Path] = {**ours, **{kind: theirs[kind] for kind in FOUR_BIT_TYPES}}
    yield ["MB", *(f"{file.stat().st_size / 1e6:.0f}" for file in files.values()), ""]
    for prompt in prompts:
        timings = {key: contender(file, threads, prompt, TOKENS_AFTER) for key, file in files.items()}
        both_phases = medians(timings, rounds)
        for label, phase in ((f"A prompt of {prompt:,}", PREFILL), ("Decoding after it", DECODE)):
            speeds = {key: pair[phase] for key, pair in both_phases.items()}
            fastest = max(FOUR_BIT_TYPES, key=speeds.__getitem__)
            our_cells = [f"{speeds[recipe]:.1f} ({speeds[recipe] / speeds[fastest]:.2f})" for recipe in ours]
            their_cells = [f"{speeds[kind]:.1f}" for kind in FOUR_BIT_TYPES]
            yield [label, *our_cells, *their_cells, fastest]


def _first_answer_row(file: Path, threads: int) -> Row:
    command = BIN / "tb-run", "--model", file, "--threads", threads, "--ignore-eos", "--max-tokens", 8
    with tempfile.TemporaryDirectory() as empty:
        first = measure(*command, NUMBA_CACHE_DIR=empty).seconds
        second = measure(*command, NUMBA_CACHE_DIR=empty).seconds
    return _row("Seconds to a machine's first answer, against its second", first, second, digits=1)


def _other_rows(source: Path, threads: int, rounds: int) -> Iterator[Row]:
    files = {recipe: our_file(source, recipe, threads) for recipe in (SPARSE_4, SPARSE_8, SPARSE_16)}
    tb_run = BIN / "tb-run", "--model", files[SPARSE_4], "--threads", threads, "--ignore-eos", "--max-tokens"
    measure(*tb_run, 2)  # fills the kernel cache

    timings = {key: contender(file, threads) for key, file in [*files.items(), *gguf_files(source, ["Q8_0"]).items()]}
    speeds = medians(timings | {"reading": partial(probe, "timings", "bandwidth", threads)}, rounds)
    for recipe, kind in ((SPARSE_8, "Q8_0"), (SPARSE_16, "bf16")):
        yield _row(f"Decoding at {recipe.bits} bits, against {kind}", speeds[recipe][DECODE], speeds[kind][DECODE])
    decode_speed = speeds[SPARSE_4][DECODE]
    store = Container(files[SPARSE_4])
    weight_bytes = sum(store.stored_bytes(name) for name in store.entries)
    yield _row("GB/s, against reading alone", weight_bytes * decode_speed / 1e9, speeds["reading"] / 1e9, 1)
    with _busy_core():
        yield _row("Decoding beside a busy process, against alone", timings[SPARSE_4]()[DECODE], decode_speed)

    starts = {
        "tb-run": lambda: measure(*tb_run, 1).seconds,
        "torch": lambda: measure(BIN / "python", "-c", "import torch").seconds,
    }
    seconds = medians(starts, rounds)
    yield _row("Seconds to the first token, against `import torch`", seconds["tb-run"], seconds["torch"], digits=2)
    yield _first_answer_row(files[SPARSE_4], threads)

    shape = Shape.of(json.loads((source / "config.json").read_text()))
    kv_cache_bytes = 4 * shape.blocks * shape.kv_heads * shape.width * TOKENS
    allowed = files[SPARSE_4].stat().st_size + kv_cache_bytes + 400e6
    yield _row("Peak MB, against file + KV cache + 400", measure(*tb_run, TOKENS).largest / 1e6, allowed / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=[SMOLLM_LARGE, "HuggingFaceTB/SmolLM2-360M-Instruct"])
    parser.add_argument("--prompts", nargs="*", type=int, default=PROMPTS, help="their lengths in tokens")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="only the speeds at 4 bits")
    options = parser.parse_args()
    threads, rounds = options.threads, options.rounds
    print(f"{machine(threads)}. Tokens a second, unless a row says otherwise.")
    for source in map(model_folder, options.models):
        contenders = "Tensorbit dense", "Tensorbit 2:4", *FOUR_BIT_TYPES
        print_table(
            (source.name, *contenders, "The fastest type"), _four_bit_rows(source, options.prompts, threads, rounds)
        )
        if not options.brief:
            heading = "2:4, at 4 bits unless named", "Tensorbit", "Other", "Ratio"
            print_table(heading, _other_rows(source, threads, rounds))


if __name__ == "__main__":
    main()
