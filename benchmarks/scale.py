"""Time and memory on synthetic checkpoints: as large as Mistral-7B, ten times as deep, larger than memory."""

import argparse
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import WORK, machine, planned, print_table, receipts, workflow
from benchmarks.synthetic import write_model, write_text

FOLDER = WORK / "scale"
BLOCK_BYTES = 436e6  # of one Mistral-7B block
Row = tuple[str, str]


def _forget(files: list[Path]) -> None:
    """Both contenders start with the source on disk only."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _copy_and_hash(files: list[Path]) -> float:
    began = time.perf_counter()
    for path in files:
        checksum = hashlib.sha256()
        with path.open("rb") as source, (FOLDER / f"{path.name}.copy").open("wb") as target:
            while chunk := source.read(8 << 20):
                checksum.update(chunk)
                target.write(chunk)
            os.fsync(target.fileno())
    seconds = time.perf_counter() - began
    for copy in FOLDER.glob("*.copy"):
        copy.unlink()
    return seconds


def _texts() -> dict[str, Any]:
    roles = ("calibration", "evaluation")
    return {role: write_text(FOLDER / f"{role}.txt", 20_000, seed) for seed, role in enumerate(roles)}


def mistral(threads: int) -> Iterator[Row]:
    model, results = write_model(FOLDER / "model"), FOLDER / "results"
    files = sorted(model.glob("*.safetensors"))
    _forget(files)
    peer = _copy_and_hash(files)
    _forget(files)
    run = workflow(results, "merge", threads, model=model, method="magnitude", **_texts())
    sizes = (sum(file.stat().st_size for file in files), (planned(results, "merge")[0] / "model.tbm").stat().st_size)
    yield "Source, and model.tbm", f"{sizes[0] / 1e9:.1f} GB, {sizes[1] / 1e9:.1f} GB"
    yield "Copying and hashing the source", f"{peer:.0f} s"
    yield ("The workflow up to merge, by magnitude", f"{run.seconds:.0f} s, {run.seconds / peer:.2f} times that")
    for stage in ("prune", "verify", "merge"):
        yield f"of which {stage}", f"{sum(receipt['seconds'] for receipt in receipts(results, stage)):.0f} s"
    yield "Its largest process", f"{run.largest / 2**30:.2f} GiB"


def depth(threads: int) -> Iterator[Row]:
    small = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    found = []
    for blocks in (1, 6, 60):  # the first only fills the kernel cache
        model, results = (
            write_model(FOLDER / f"model-{blocks}", num_hidden_layers=blocks, **small),
            FOLDER / "results",
        )
        workflow(results, "prune", threads, model=model, shards=1, calibration_samples=32, **_texts())
        (receipt,) = receipts(results, "prune")
        if blocks > 1:
            found.append((receipt["seconds"], receipt["peak_bytes"]))
            yield f"Iterative on {blocks} blocks", f"{found[-1][0]:.0f} s, {found[-1][1] / 1e6:.0f} MB"
    yield "Growth", f"time {found[1][0] / found[0][0]:.1f} times, memory {found[1][1] / found[0][1] - 1:+.1%}"


def beyond(threads: int) -> Iterator[Row]:
    """A tenth more than this machine's memory. Takes 2.4 times that memory in disk."""
    memory, results = psutil.virtual_memory().total, FOLDER / "results"
    model = write_model(FOLDER / "model", num_hidden_layers=int(1.1 * memory / BLOCK_BYTES))
    size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    brief = {"evaluation_samples": 1, "sequence_length": 32, "max_tokens": 2, "prompt": "a"}
    run = workflow(results, "report", threads, model=model, method="magnitude", **brief, **_texts())
    yield "Source, and memory", f"{size / 1e9:.1f} GB, {memory / 1e9:.1f} GB"
    yield "The whole workflow, by magnitude", f"{run.seconds:.0f} s"
    for stage in ("smoke", "baseline", "evaluate"):
        (receipt,) = receipts(results, stage)
        yield (
            f"of which {stage}",
            f"{receipt['seconds']:.0f} s, {receipt['peak_bytes'] / 1e9:.1f} GB with mapped pages",
        )


def main() -> None:
    parts = {part.__name__: part for part in (mistral, depth, beyond)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print(machine(options.threads))
    for name in options.parts:
        shutil.rmtree(FOLDER, ignore_errors=True)
        print_table((name, "Result"), parts[name](options.threads))
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
