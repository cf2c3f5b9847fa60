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
from typing import Any

import numpy as np

from benchmarks.common import (
    BIN,
    SMOLLM,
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
LONG_PROMPT = 512
CONTEXT = 2048
BRIEF_PROMPT = 128
BRIEF_TOKENS = 32
# Each recipe is a sparsity and a number of bits.
SPARSE_4 = "2:4", 4
DENSE_4 = "none", 4
SPARSE_8 = "2:4", 8
SPARSE_16 = "2:4", 16
PREFILL, DECODE = range(2)  # the speeds that a contender gives
Row = tuple[str, str, str, str]


def medians(timings: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, Any]:
    """Return the median of each timing. They take turns, so that a slow minute of the machine hits them all."""
    results = [[timing() for timing in timings.values()] for _ in range(rounds)]
    return {key: np.median(column, 0) for key, column in zip(timings, zip(*results, strict=True), strict=True)}


def contender(file: Path, threads: int, prompt: int = PROMPT, tokens: int = TOKENS) -> Callable[[], list[float]]:
    """Return a function that measures tokens a second: of the prompt, and of decoding."""
    if file.suffix == ".gguf":
        return partial(probe, "peers.llama_cpp", "speed", file, threads, prompt, tokens, python=PEER)
    return partial(probe, "timings", "speed", threads, file, prompt, tokens)


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def _row(label: str, value: float, baseline: float, digits: int = 0) -> Row:
    return label, f"{value:.{digits}f}", f"{baseline:.{digits}f}", f"{value / baseline:.2f}"


def _model_files(source: Path, threads: int, recipes: Sequence[tuple[str, int]]) -> dict[tuple[str, int] | str, Path]:
    """Make our containers, by recipe, and llama.cpp's files, by type."""
    results = WORK / "decode" / source.name
    files: dict[tuple[str, int] | str, Path] = {}
    for sparsity, bits in recipes:
        workflow(results, "merge", threads, model=source, method="magnitude", sparsity=sparsity, bits=bits)
        files[sparsity, bits] = planned(results, "merge")[0] / "model.tbm"  # speed ignores the values
    for gguf in map(Path, probe("peers.llama_cpp", "convert", source, results, python=PEER)):
        files[gguf.stem] = gguf
    return files


def _first_answer_row(file: Path, threads: int) -> Row:
    command = BIN / "tb-run", "--model", file, "--threads", threads, "--ignore-eos", "--max-tokens", 8
    with tempfile.TemporaryDirectory() as empty:
        first = measure(*command, NUMBA_CACHE_DIR=empty).seconds
        second = measure(*command, NUMBA_CACHE_DIR=empty).seconds
    return _row("Seconds to a machine's first answer, against its second", first, second, digits=1)


def _brief_rows(source: Path, threads: int, rounds: int) -> Iterator[Row]:
    files = _model_files(source, threads, [SPARSE_4, DENSE_4])
    keys = SPARSE_4, DENSE_4, "Q4_0"
    speeds = medians({key: contender(files[key], threads, BRIEF_PROMPT, BRIEF_TOKENS) for key in keys}, rounds)
    for label, phase in ((f"A prompt of {BRIEF_PROMPT}", PREFILL), ("Decoding", DECODE)):
        for sparsity, bits in (SPARSE_4, DENSE_4):
            name = f"{label}, {sparsity} at {bits} bits, against Q4_0"
            yield _row(name, speeds[sparsity, bits][phase], speeds["Q4_0"][phase], digits=1)
    yield _first_answer_row(files[SPARSE_4], threads)


def _model_rows(source: Path, threads: int, rounds: int) -> Iterator[Row]:
    files = _model_files(source, threads, [SPARSE_4, DENSE_4, SPARSE_8, SPARSE_16])
    tb_run = BIN / "tb-run", "--model", files[SPARSE_4], "--threads", threads, "--ignore-eos", "--max-tokens"
    measure(*tb_run, 2)  # fills the kernel cache

    timings = {key: contender(file, threads) for key, file in files.items()}
    speeds = medians(timings | {"reading": partial(probe, "timings", "bandwidth", threads)}, rounds)
    for (sparsity, bits), kind in ((SPARSE_4, "Q4_0"), (DENSE_4, "Q4_0"), (SPARSE_8, "Q8_0"), (SPARSE_16, "bf16")):
        label = f"Decoding, {sparsity} at {bits} bits, against {kind}"
        yield _row(label, speeds[sparsity, bits][DECODE], speeds[kind][DECODE])
    decode_speed = speeds[SPARSE_4][DECODE]
    store = Container(files[SPARSE_4])
    weight_bytes = sum(store.stored_bytes(name) for name in store.entries)
    yield _row("GB/s, against reading alone", weight_bytes * decode_speed / 1e9, speeds["reading"] / 1e9, 1)

    for label, length, phase in (
        (f"A prompt of {LONG_PROMPT}", LONG_PROMPT, PREFILL),
        (f"Decoding after {CONTEXT}", CONTEXT, DECODE),
    ):
        pair = medians({key: contender(files[key], threads, length, 64) for key in (SPARSE_4, "Q4_0")}, rounds)
        yield _row(f"{label}, against Q4_0", pair[SPARSE_4][phase], pair["Q4_0"][phase])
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
    parser.add_argument("--models", nargs="*", default=[SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="only a few rows at 4 bits, for a large model")
    options = parser.parse_args()
    rows = _brief_rows if options.brief else _model_rows
    print(f"{machine(options.threads)}. Tokens a second, and 2:4 at 4 bits, unless a row says otherwise.")
    for source in map(model_folder, options.models):
        print_table((source.name, "Tensorbit", "Other", "Ratio"), rows(source, options.threads, options.rounds))


if __name__ == "__main__":
    main()
