"""tb-run beside llama.cpp on the dense model."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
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
PROMPT, TOKENS, LONG_PROMPT, CONTEXT = 16, 128, 512, 2048
SPARSE, DENSE, WIDE, FULL = RECIPES = ("2:4", 4), ("none", 4), ("2:4", 8), ("2:4", 16)
Row = tuple[str, str, str, str]


def medians(timings: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, Any]:
    """The contenders take turns, so that a slow minute of the machine hits them all."""
    results = [[timing() for timing in timings.values()] for _ in range(rounds)]
    return {key: np.median(column, 0) for key, column in zip(timings, zip(*results, strict=True), strict=True)}


def contender(file: Path, threads: int, prompt: int = PROMPT, tokens: int = TOKENS) -> Callable[[], list[float]]:
    """Gives tokens a second: of the prompt, and of decoding."""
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


def _row(label: str, ours: float, theirs: float, digits: int = 0) -> Row:
    return label, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{ours / theirs:.2f}"


def _model_rows(source: Path, threads: int, rounds: int) -> Iterator[Row]:
    results, files = WORK / "decode" / source.name, dict[Any, Path]()
    for sparsity, bits in RECIPES:
        workflow(results, "merge", threads, model=source, method="magnitude", sparsity=sparsity, bits=bits)
        files[sparsity, bits] = planned(results, "merge")[0] / "model.tbm"  # speed ignores the values
    files |= {Path(x).stem: Path(x) for x in probe("peers.llama_cpp", "convert", source, results, python=PEER)}
    command = BIN / "tb-run", "--model", files[SPARSE], "--threads", threads, "--ignore-eos", "--max-tokens"
    measure(*command, 2)  # fills the kernel cache
    timings = {key: contender(file, threads) for key, file in files.items()}
    found = medians(timings | {"reading": partial(probe, "timings", "bandwidth", threads)}, rounds)
    for (sparsity, bits), kind in ((SPARSE, "Q4_0"), (DENSE, "Q4_0"), (WIDE, "Q8_0"), (FULL, "bf16")):
        yield _row(f"Decoding, {sparsity} at {bits} bits, against {kind}", found[sparsity, bits][1], found[kind][1])
    weights = sum(map((store := Container(files[SPARSE])).stored_bytes, store.entries))
    yield _row("GB/s, against reading alone", weights * found[SPARSE][1] / 1e9, found["reading"] / 1e9, 1)
    for label, length, side in (
        (f"A prompt of {LONG_PROMPT}", LONG_PROMPT, 0),
        (f"Decoding after {CONTEXT}", CONTEXT, 1),
    ):
        pair = medians({key: contender(files[key], threads, length, 64) for key in (SPARSE, "Q4_0")}, rounds)
        yield _row(f"{label}, against Q4_0", pair[SPARSE][side], pair["Q4_0"][side])
    with _busy_core():
        yield _row("Decoding beside a busy process, against alone", timings[SPARSE]()[1], found[SPARSE][1])
    starts = {"ours": (*command, 1), "torch": (BIN / "python", "-c", "import torch")}
    seconds = medians({key: lambda words=words: measure(*words).seconds for key, words in starts.items()}, rounds)
    yield _row("Seconds to the first token, against `import torch`", *seconds.values(), digits=2)
    shape = Shape.of(json.loads((source / "config.json").read_text()))
    allowed = files[SPARSE].stat().st_size + 4 * shape.blocks * shape.kv_heads * shape.width * TOKENS + 400e6
    yield _row("Peak MB, against file + KV cache + 400", measure(*command, TOKENS).largest / 1e6, allowed / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=[SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{machine(options.threads)}. Tokens a second, and 2:4 at 4 bits, unless a row says otherwise.")
    for source in map(model_folder, options.models):
        print_table((source.name, "Tensorbit", "Other", "Ratio"), _model_rows(source, options.threads, options.rounds))


if __name__ == "__main__":
    main()
