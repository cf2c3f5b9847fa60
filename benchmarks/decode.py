"""tb-run beside llama.cpp, torch and transformers on the dense model."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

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
from tensorbit.formats.llama import Shape

PEER = peer("llama-cpp")
PROMPT, TOKENS, LONG_PROMPT, ROUNDS = 16, 128, 512, 5
Row = tuple[str, str, str, str]


def _medians(*timings: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """The contenders take turns, so that a slow minute of the machine hits them all."""
    results = [[timing() for timing in timings] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def _row(label: str, ours: float, theirs: float, digits: int = 0) -> Row:
    return label, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{ours / theirs:.2f}"


def _model_rows(source: Path, threads: int) -> Iterator[Row]:
    results = WORK / "decode" / source.name
    workflow(results, "merge", threads, model=source, method="magnitude")  # speed ignores the values
    file = planned(results, "merge")[0] / "model.tbm"
    command = BIN / "tb-run", "--model", file, "--threads", threads, "--ignore-eos", "--max-tokens"
    measure(*command, 2)  # fills the kernel cache
    ours = partial(probe, "timings", "decode", threads, file, PROMPT, TOKENS)
    peers = {
        Path(gguf).stem: partial(probe, "peers.llama_cpp", "decode", gguf, threads, PROMPT, TOKENS, python=PEER)
        for gguf in probe("peers.llama_cpp", "convert", source, results, python=PEER)
    }
    speed, *others = _medians(ours, *peers.values())
    for kind, theirs in zip(peers, others, strict=True):
        yield _row(f"Tokens/s, against llama.cpp {kind}", speed, theirs)
    with _busy_core():
        crowded = _medians(ours, rounds=3)[0]
    yield _row("Tokens/s beside a busy process, against alone", crowded, speed)
    yield _row(
        "Prompt tokens/s, against transformers fp32", *probe("timings", "prompt", threads, file, source, LONG_PROMPT)
    )
    starts = _medians(
        lambda: measure(*command, 1).seconds, lambda: measure(BIN / "python", "-c", "import torch").seconds
    )
    yield _row("Seconds to the first token, against `import torch`", *starts, digits=2)
    shape = Shape.of(json.loads((source / "config.json").read_text()))
    allowed = file.stat().st_size + 8 * shape.blocks * shape.kv_heads * shape.width * TOKENS + 400e6
    yield _row("Peak MB, against file + KV cache + 400", measure(*command, TOKENS).largest / 1e6, allowed / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=[SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(machine(options.threads))
    for source in map(model_folder, options.models):
        print_table((source.name, "Tensorbit", "Other", "Ratio"), _model_rows(source, options.threads))
    product = probe("timings", "product", options.threads)
    rows = [
        _row("Products/s, against torch bf16", 1 / product["ours"], 1 / product["torch"]),
        _row("GB/s, against reading alone", product["rate"] / 1e9, product["bandwidth"] / 1e9, 1),
    ]
    print_table(("14336 x 4096", "Tensorbit", "Other", "Ratio"), rows)


if __name__ == "__main__":
    main()
