"""Quality, time and peak memory of each strategy, beside llm-compressor on the same tokens."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import texts as corpus
from benchmarks.common import (
    WORK,
    Measured,
    machine,
    measure,
    model_folder,
    peer,
    planned,
    print_table,
    probe,
    workflow,
)
from benchmarks.quantized import as_checkpoint
from tensorbit.artifacts import read_json
from tensorbit.formats.arrays import load_array

PEER = peer("llm-compressor")
PEERS = ("SparseGPT", "Wanda")
OURS = (
    "OneShot/2:4",
    "Iterative/2:4",
    "BlockOBS/2:4",
    "Iterative/4:8",
    "Iterative/8:16",
    "Iterative/2:4/rearrange",
    "BlockOBS/2:4/rearrange",
)


def _fresh(results: Path, threads: int, settings: dict[str, Any]) -> np.ndarray:
    """Return the calibration windows. The results then hold only those, so every strategy pays for all its own work."""
    shutil.rmtree(results, ignore_errors=True)
    workflow(results, "download", threads, **settings)  # text files are read before the download
    if "calibration" not in settings:
        workflow(results, "windows", threads, **settings)
    jobs = read_json(results / ".work/run.json")["graph"]["jobs"].values()
    needs = next(job["needs"] for job in jobs if job["stage"] == "prune")
    folders = [results / needs[role] for role in ("windows", "questions") if role in needs]
    return np.concatenate([load_array(folder / "windows.part") for folder in folders])


def _run(name: str, threads: int, settings: dict[str, Any]) -> tuple[Measured, Path]:
    results = WORK / "quality"
    if name in PEERS:
        windows = _fresh(results, threads, settings)
        tokens = results / "tokens.npy"
        np.save(tokens, windows)
        command = (PEER, "-m", "benchmarks.peers.llm_compressor", name, settings["model"], tokens, results / name)
        return measure(*command, OMP_NUM_THREADS=str(threads), CUDA_VISIBLE_DEVICES=""), results / name
    strategy, sparsity, *options = name.split("/")
    settings = {**settings, "strategy": strategy, "sparsity": sparsity, "rearrange": "rearrange" in options}
    _fresh(results, threads, settings)
    measured = workflow(results, "prune", threads, **settings)
    workflow(results, "merge", threads, **settings)
    return measured, planned(results, "merge")[0] / "model.tbm"


def _divergences(model: Path, pruned: Path, texts: corpus.Texts) -> list[str]:
    folder = pruned if pruned.is_dir() else as_checkpoint(pruned, model)
    return [f"{kl:.3f}" for kl in probe("divergence", model, folder, texts.wiki, 16, texts.docs, 8)]


def _rows(
    names: list[str], model: Path, texts: corpus.Texts, threads: int, default_windows: int | None
) -> Iterator[list[Any]]:
    """On WikiText the scores are perplexities, and on the default text KL divergences."""
    if default_windows:
        settings: dict[str, Any] = {"calibration_samples": default_windows}
        score = partial(_divergences, model, texts=texts)
    else:
        settings = texts.settings()
        score = texts.score
        yield ["Dense", *score(model), "", "", ""]
    peer_seconds = None
    for name in names:
        measured, pruned = _run(name, threads, {"model": model, **settings})
        peer_seconds = measured.seconds if name == "SparseGPT" else peer_seconds
        yield [
            f"llm-compressor {name}, 2:4" if name in PEERS else name.replace("/", ", "),
            *score(pruned),
            f"{measured.seconds:.0f}",
            f"{measured.seconds / peer_seconds:.2f}" if peer_seconds else "",
            f"{measured.together / 1e9:.2f}",
        ]


def _default_recipe(model: Path, texts: corpus.Texts, threads: int) -> Iterator[list[Any]]:
    """Iterative on text that the model samples."""
    shutil.rmtree(results := WORK / "quality", ignore_errors=True)
    workflow(results, "merge", threads, model=model)
    file, windows = planned(results, "merge")[0] / "model.tbm", planned(results, "windows")[0]
    sampling = read_json(windows / "receipt.json")["seconds"]
    forward = probe("timings", "forward", threads, model, windows / "windows.part")
    size = file.stat().st_size / sum(path.stat().st_size for path in model.glob("*.safetensors"))
    yield [*texts.score(file), f"{size:.3f}", f"{sampling:.0f}", f"{sampling / forward:.2f}"]


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument(
        "--rows", nargs="+", default=[*PEERS, *OURS, "default"], help="peers, STRATEGY/N:M[/rearrange], default"
    )
    parser.add_argument(
        "--default-text", type=int, metavar="WINDOWS", help="calibrate on this much of it, and score the KL divergence"
    )
    options = parser.parse_args()
    texts, model = corpus.Texts.find(options.data), model_folder(options.model)
    print(f"{model.name}; {machine(options.threads)}")
    heading = "Pruner", "Wiki", "Docs", "Seconds", "Time against SparseGPT", "Peak GB"
    if rows := [row for row in options.rows if row != "default"]:
        print_table(heading, _rows(rows, model, texts, options.threads, options.default_text))
    if "default" in options.rows:
        columns = "Default recipe: Wiki", "Docs", "Size against source", "Seconds to sample", "In forward passes"
        print_table(columns, _default_recipe(model, texts, options.threads))


if __name__ == "__main__":
    main()
