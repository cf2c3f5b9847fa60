"""`tensorbit eval`."""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorbit import hub
from tensorbit.artifacts import holding, user_cache, wait_for_lock
from tensorbit.cli.common import Parser, add_supplies, json_on_failure, path
from tensorbit.data.probes import load_probes
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores, prepare_process
from tensorbit.progress import printable
from tensorbit.recipe import Recipe, parse_recipes

# flag: the workflow's setting, and help
SETTINGS = {
    "text": ("evaluation", "a held-out text file, or a folder of images (default: the source's own text)"),
    "text-column": ("text_column", "the column or key that holds the text"),
    "samples": ("evaluation_samples", "windows of text, documents or images (as evaluation_samples)"),
    "sequence-length": ("sequence_length", f"tokens in a window ({Recipe.sequence_length}, or the model's context)"),
    "probes": ("probes", "a file of your own, or `none`"),
    "max-kl": ("max_kl", "exit 1 above this KL divergence"),
    "min-kept": ("min_kept", "exit 1 below this share of the source's right answers"),
    "device": ("device", "cpu, cuda or auto"),
    "threads": ("threads", "all cores by default"),
    "seed": ("seed", "for sampled text"),
}


def _parser() -> Parser:
    parser = Parser(prog="tensorbit eval", description="Say whether a compressed model still works.")
    parser.add_argument("file", type=path, help="a container, or a transformers folder")
    parser.add_argument("--against", metavar="SOURCE", help="the dense model: a folder, a container or a Hub id")
    for flag, (key, text) in SETTINGS.items():
        parser.add_argument(f"--{flag}", dest=key, help=text)
    parser.add_argument("--tasks", nargs="+", default=[], help="lm-evaluation-harness's tasks (the `eval` extra)")
    parser.add_argument("--include-path", type=path, help="a folder with tasks of your own")
    parser.add_argument("--limit", type=int, help="the most examples of each task")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_supplies(parser)
    return parser


def eval(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse(arguments)
    options.tasks = [name for word in options.tasks for name in word.split(",") if name]
    if not options.against and (not options.tasks or options.max_kl or options.min_kept):
        parser.error("name the dense model with --against")
    if options.limit is not None and options.limit < 1:
        parser.error("--limit must be 1 or more")
    with json_on_failure(options.json):
        found, lines = _measure(options)
    print(json.dumps({"ok": True, **_finite(found)}) if options.json else printable("\n".join(lines)), flush=True)
    if missed := found.get("missed_gates"):
        raise TensorbitError(f"The model misses a gate: {'; '.join(missed)}.")


def _measure(options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    (recipe,) = parse_recipes({key: getattr(options, key) for key, _ in SETTINGS.values()})
    probes, threads = load_probes(recipe.probes), recipe.threads or available_cores()
    if options.tasks and not find_spec("lm_eval"):
        raise TensorbitError("--tasks needs the `eval` extra. Install tensorbit[eval].")
    prepare_process(threads)
    from tensorbit.formats.opening import open_runnable
    from tensorbit.models.source import ensure_tokenizer
    from tensorbit.runtime.runner import Runner
    from tensorbit.stages.assess import assess

    stores = {"compressed": ensure_tokenizer(open_runnable(options.file, options.config, options.tokenizer))}
    if options.tasks:
        from tensorbit.evaluate import harness

        manager = harness.find_tasks(options.tasks, options.include_path)
    found: dict[str, Any] = {}
    lines: list[str] = []
    if options.against:
        source = _source(options.against, stores["compressed"].provenance)
        stores["dense"] = ensure_tokenizer(open_runnable(source))
        assessment = assess(stores["dense"], stores["compressed"], recipe, probes, bool(options.sequence_length))
        found, lines = assessment.as_json(), assessment.summary()
    if options.tasks:
        found["tasks"] = {
            side: harness.run_tasks(Runner(store, recipe.device, threads), options.tasks, manager, options.limit)
            for side, store in stores.items()
        }
        lines += _task_lines(**found["tasks"])
    return found, lines


def _task_lines(compressed: dict[str, Any], dense: dict[str, Any] | None = None) -> list[str]:
    return [
        f"task        {task} {name.removesuffix(',none')} {value:.4f}"
        + (f" (dense {dense[task][name]:.4f})" if dense else "")
        for task, metrics in compressed.items()
        for name, value in metrics.items()
        if "_stderr" not in name
    ]


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _source(name: str, provenance: dict[str, Any]) -> Path:
    """A Hub id is fetched into the user's cache, at the commit that the model was made from."""
    if path(name).exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".tbm"):
        return path(name)
    made_from = provenance.get("source", {})
    pinned = hub.pin_model(name, (made_from.get("name") == name and made_from.get("revision")) or Recipe.revision, {})
    folder = user_cache() / "tensorbit/models" / str(pinned["revision"])
    with holding(wait_for_lock(folder / ".lock")):
        hub.Repository(name, pinned["revision"]).fetch_all(pinned["files"], folder)
    return folder
