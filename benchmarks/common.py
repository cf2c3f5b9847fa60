"""Run and measure commands. This imports no torch, since a child's peak memory starts at its parent's."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
WORK = ROOT / "results" / "benchmarks"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMOLLM_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Measured(NamedTuple):
    seconds: float
    largest: int  # bytes resident in the largest process, at its peak
    together: int  # in all of the command's processes at once
    output: str


def measure(*command: Any, **environment: str) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began, ended, sums = time.perf_counter(), threading.Event(), [0]
        process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env={**os.environ, **environment}, stdout=out, stderr=errors
        )

        def watch() -> None:
            while not ended.wait(0.5):
                with suppress(psutil.Error):
                    top = psutil.Process(process.pid)
                    sums.append(sum(p.memory_info().rss for p in (top, *top.children(recursive=True))))

        threading.Thread(target=watch).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        ended.set()
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{errors.read()[-4000:]}\nThis failed: {' '.join(map(str, command))}")
        return Measured(seconds, usage.ru_maxrss * 1024, max(*sums, usage.ru_maxrss * 1024), out.read())


def probe(module: str, *arguments: Any, python: Path = BIN / "python", **environment: str) -> Any:
    """Run one of these modules in a process of its own, and read the JSON on its last line."""
    done = measure(python, "-m", f"benchmarks.{module}", *arguments, **environment)
    return json.loads(done.output.splitlines()[-1])


def peer(name: str) -> Path:
    """The Python of an environment that `make` installs."""
    return ROOT / ".peers" / name / "bin/python"


def workflow(results: Path, until: str, threads: int, **settings: Any) -> Measured:
    config = [f"{key}={value}" for key, value in {"results": results, "device": "cpu", **settings}.items()]
    return measure(BIN / "tensorbit", "run", "--cores", threads, "--until", until, "--config", *config)


def planned(results: Path, stage: str) -> list[Path]:
    """The folders of a stage's jobs in the latest run."""
    jobs = json.loads((results / ".work/run.json").read_text())["graph"]["jobs"].values()
    return [results / job["folder"] for job in jobs if job["stage"] == stage]


def receipts(results: Path, stage: str) -> list[dict[str, Any]]:
    return [json.loads((folder / "receipt.json").read_text()) for folder in planned(results, stage)]


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    folder = WORK / "models" / model.rpartition("/")[2]
    measure(BIN / "tensorbit", "download", "--repo", model, "--output", folder)
    return folder


def machine(threads: int) -> str:
    name = platform.processor()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return f"{name}, {threads} threads"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Markdown, a row at a time, so that a long run shows each result as it comes."""
    print(f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
