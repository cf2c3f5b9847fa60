"""Check and time everything that runs on a GPU, within 9 minutes. It needs no network, Snakemake or install.

Each part has a process and a time limit of its own, so that a crash or a hang hides nothing else.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import ROOT, print_table
from benchmarks.synthetic import write_model

SECONDS = {
    "tests": 95,
    "kernels": 60,
    "sampling": 30,
    "block-16": 45,
    "block-4": 60,
    "rounding": 60,
    "rearranging": 60,
    "distillation": 45,
    "decoding": 80,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Parts are forked from a process that has imported these, and has not touched CUDA.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "numba", "transformers.models.mistral.modeling_mistral"])


def _run(part: str, source: Path, dry: bool) -> None:
    from benchmarks import gpu_kernels, gpu_stages

    device = torch.device("cpu" if dry else "cuda")
    bench = gpu_stages.Bench(source, device, *((2, 40) if dry else (128, 2048)))
    if part == "tests":  # without a GPU, the suite runs them in the simulator
        flags = "-q", "--noconftest", "-k", "not prune_stage", *["--collect-only"] * dry
        environment = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(dry)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        subprocess.run(
            [sys.executable, "-m", "pytest", *flags, "tests/cuda/on_device.py"], cwd=ROOT, env=environment, check=True
        )
    elif part == "kernels":
        print_table(gpu_kernels.HEADING, gpu_kernels.kernel_rows(device, *((16, 64, 1) if dry else ())))
    else:
        rows = bench.block({"block-4": 4}.get(part)) if part.startswith("block") else getattr(bench, part)()
        print_table((part, ""), rows)
    if not dry and part != "tests":
        print(f"\nPeak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def _outcome(part: str, source: Path, dry: bool) -> str:
    process = CONTEXT.Process(target=_run, args=(part, source, dry))
    process.start()
    process.join(SECONDS[part] * (5 if dry else 1))
    if process.is_alive():
        process.kill()
        return "OUT OF TIME"
    return "FAILED" if process.exitcode else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument(
        "--dry-run", action="store_true", help="on the CPU and at a tiny size, so its times mean nothing"
    )
    options = parser.parse_args()
    if not (options.dry_run or torch.cuda.is_available()):
        sys.exit("error: torch finds no CUDA device. See `tensorbit doctor`, or give --dry-run.")
    print(f"{'A dry run' if options.dry_run else torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        source = write_model(Path(folder, "source"), num_hidden_layers=2, **(TINY if options.dry_run else {}))
        for part in options.parts:
            began = time.monotonic()
            outcomes.append((part, _outcome(part, source, options.dry_run), f"{time.monotonic() - began:.0f}"))
    print_table(("Part", "Outcome", "Seconds"), outcomes)
    sys.exit(any(outcome != "ok" for _, outcome, _ in outcomes))


if __name__ == "__main__":
    main()
