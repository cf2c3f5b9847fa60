"""`tensorbit eval` says whether a compressed model still works.

The modules that load torch are imported inside functions, after `prepare_process` has set the threads.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tensorbit import hub
from tensorbit.artifacts import holding, user_cache, wait_for_lock
from tensorbit.cli.common import Parser, add_side_files, json_on_failure, path, print_json
from tensorbit.data.probes import load_probes
from tensorbit.errors import MISSED_GATE, TensorbitError, say
from tensorbit.evaluate.advice import advice
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tensorbit.formats.store import parse_object
from tensorbit.machine import available_cores, prepare_process
from tensorbit.progress import printable
from tensorbit.recipe import Recipe, parse_recipes
from tensorbit.report.evidence import assessment_json
from tensorbit.report.summary import advice_lines, assessment_lines, summary_line

if TYPE_CHECKING:
    from tensorbit.evaluate.harness import TaskMetrics
    from tensorbit.formats.store import Store

# Each flag has the workflow's setting that it stands for, and its help.
SETTINGS = {
    "text": ("evaluation", "a held-out text file, or a folder of images (default: a broad text, as in a run)"),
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


@dataclass
class Outcome:
    assessment: Assessment | None = None  # with --against
    tasks: dict[str, "TaskMetrics"] = field(default_factory=dict)  # with --tasks: of "compressed", and of any "dense"

    def as_json(self) -> dict[str, object]:
        fields: dict[str, object] = {}
        if self.assessment:
            fields |= assessment_json(self.assessment)
        if self.tasks:
            fields["tasks"] = self.tasks
        return fields

    def lines(self) -> Iterator[str]:
        if self.assessment:
            yield from assessment_lines(self.assessment)
        for task, metrics in self.tasks.get("compressed", {}).items():
            for metric, value in metrics.items():
                if "_stderr" in metric:
                    continue
                text = f"{task} {metric.removesuffix(',none')} {value:.4f}"
                if "dense" in self.tasks:
                    text += f" (original {self.tasks['dense'][task][metric]:.4f})"
                yield summary_line("task", text)
        if self.assessment:
            yield from advice_lines(advice(self.assessment))


def _parser() -> Parser:
    parser = Parser(prog="tensorbit eval", description="Say whether a compressed model still works.")
    parser.add_argument("file", help="a container, a GGUF file, a transformers folder, or hf://OWNER/NAME/FILE")
    parser.add_argument("--against", metavar="SOURCE", help="the original model: a folder, a container or a Hub id")
    for flag, (setting, help_text) in SETTINGS.items():
        parser.add_argument(f"--{flag}", dest=setting, help=help_text)
    parser.add_argument("--tasks", nargs="+", default=[], help="lm-evaluation-harness's tasks (the `eval` extra)")
    parser.add_argument("--include-path", type=path, help="a folder with tasks of your own")
    parser.add_argument("--limit", type=int, help="the most examples of each task")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_side_files(parser)
    return parser


def eval(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse(arguments)
    options.tasks = [name for word in options.tasks for name in word.split(",") if name]
    needs_dense_model = not options.tasks or options.max_kl or options.min_kept
    if needs_dense_model and not options.against:
        parser.error("name the original model with --against")
    if options.limit is not None and options.limit < 1:
        parser.error("--limit must be 1 or more")
    with json_on_failure(options.json):
        outcome = _measure(options)
    if options.json:
        print_json(outcome.as_json())
    else:
        print(printable("\n".join(outcome.lines())), flush=True)
    if outcome.assessment and outcome.assessment.missed_gates:
        say(f"error: The model misses a gate: {'; '.join(outcome.assessment.missed_gates)}.")
        return MISSED_GATE
    return 0


def _measure(options: argparse.Namespace) -> Outcome:
    (recipe,) = parse_recipes({setting: getattr(options, setting) for setting, _ in SETTINGS.values()})
    probes = load_probes(recipe.probes)
    threads = recipe.threads or available_cores()
    if options.tasks and not find_spec("lm_eval"):
        raise TensorbitError("--tasks needs the `eval` extra. Install tensorbit[eval].")
    prepare_process(threads)
    from tensorbit.runtime.runner import Runner
    from tensorbit.stages.assess import assess

    stores = _open_models(options)
    if options.tasks:  # a wrong name is refused before the costly work
        from tensorbit.evaluate import harness

        manager = harness.find_tasks(options.tasks, options.include_path)

    outcome = Outcome()
    if options.against:
        exact_length = bool(options.sequence_length)
        outcome.assessment = assess(stores["dense"], stores["compressed"], recipe, probes, exact_length)
    if options.tasks:
        for side, store in stores.items():
            outcome.tasks[side] = harness.run_tasks(
                Runner(store, recipe.device, threads), options.tasks, manager, options.limit
            )
    return outcome


def _open_models(options: argparse.Namespace) -> dict[str, "Store"]:
    """The "compressed" one, and any "dense" one."""
    from tensorbit.formats.gguf.file import GgufFile
    from tensorbit.formats.gguf.likeness import require_same_model
    from tensorbit.formats.gguf.model import GgufModel
    from tensorbit.formats.opening import is_gguf, open_runnable
    from tensorbit.models.source import ensure_tokenizer
    from tensorbit.runtime.model import locate

    file = locate(options.file)
    compressed: Store
    if not is_gguf(file):
        compressed = ensure_tokenizer(open_runnable(file, options.config, options.tokenizer))
    elif options.against:
        compressed = GgufFile(file)
    else:
        raise TensorbitError("A GGUF file is run with its source's config and tokenizer. Name that with --against.")
    if not options.against:
        return {"compressed": compressed}
    dense = _open_source(options.against, compressed)
    if isinstance(compressed, GgufFile):
        compressed = GgufModel(compressed, dense, compact=True)
        require_same_model(compressed)
    return {"compressed": compressed, "dense": dense}


def _open_source(name: str, compressed: "Store") -> "Store":
    """An adapter is merged into the base that the compressed model was made from, or else the one that it names."""
    from tensorbit.formats.opening import open_runnable
    from tensorbit.models.source import ensure_tokenizer, open_source

    recorded = compressed.provenance.get("source", {}) if compressed.source_name else {}
    found = _find_source(name, (compressed.source_name == name and recorded.get("revision")) or Recipe.revision)
    if not (found / ADAPTER_WEIGHTS).is_file():
        return ensure_tokenizer(open_runnable(found))
    base, on_hub, revision = str(recorded.get("base")).partition("@")
    if not on_hub:
        settings = parse_object((found / ADAPTER_CONFIG).read_bytes(), f"{ADAPTER_CONFIG} of {name}")
        base, revision = str(settings.get("base_model_name_or_path")), settings.get("revision") or Recipe.revision
    return open_source(_find_source(base, revision), found)


def _find_source(name: str, revision: str) -> Path:
    """A Hub id is fetched into the user's cache."""
    looks_like_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".tbm")
    if looks_like_path or path(name).exists():
        return path(name)
    pinned = hub.pin_model(name, revision)
    folder = user_cache() / "tensorbit/models" / pinned.revision
    with holding(wait_for_lock(folder / ".lock")):
        pinned.repository.fetch_all(pinned.files, folder)
    return folder
