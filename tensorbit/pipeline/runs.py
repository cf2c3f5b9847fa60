"""The runs that results hold, found from their files alone. A run is one model.tbm, or the work towards one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tensorbit.errors import TensorbitError
from tensorbit.evaluate.results import Headline
from tensorbit.formats.container import Container
from tensorbit.number_formats import SOURCE_BITS
from tensorbit.pipeline.integrity import RECEIPT, Receipt, read_receipt
from tensorbit.pipeline.judging import REPORT
from tensorbit.pipeline.making import DISTILL, PLAN, export_folder
from tensorbit.pipeline.texts import EVALUATION
from tensorbit.pipeline.user_files import has_our_name
from tensorbit.planning.plan import Plan
from tensorbit.provenance import Compression
from tensorbit.storage import WORK, Bucket, Folder, local_path
from tensorbit.targets import TARGETS, TENSORBIT

KEY = "[0-9a-f]{12}"
RECIPE_FOLDER = re.compile(rf"[\w.-]+-{KEY}/\w+-[a-z]+-{KEY}(?=/)")
DISTILL_FOLDER = re.compile(rf"{RECIPE_FOLDER.pattern}/{DISTILL.name}-{KEY}(?=/)")
ID_LENGTH = 6


@dataclass(frozen=True)
class Run:
    folder: str  # under the results: its recipe's, or its distillation's within that
    recipe: str
    file: str  # in that folder: the file that the target runs, once that is there, and otherwise model.tbm
    file_bytes: int | None  # None until its model.tbm is finished
    headlines: dict[str | None, Headline]  # the latest for each held-out text, by its digest. The newest comes last.
    attempt: int | None = None  # at a KL floor, where there were several
    superseded: bool = False  # by another of those attempts

    @property
    def headline(self) -> Headline | None:
        return next(reversed(self.headlines.values()), None)

    @property
    def key(self) -> str:
        return self.folder.rpartition("-")[2]

    @property
    def id(self) -> str:
        return self.key[:ID_LENGTH]

    @property
    def model(self) -> str:
        return self.folder.partition("/")[0].rpartition("-")[0]

    @property
    def recipe_folder(self) -> str:
        return "/".join(self.folder.split("/")[:2])

    @property
    def is_distilled(self) -> bool:
        return self.folder != self.recipe_folder


def finished_jobs(results: Folder) -> dict[str, Receipt]:
    """By folder. Refuses a folder that has none."""
    receipts = {}
    for name in results.names(""):
        folder, _, file = name.rpartition("/")
        if file == RECEIPT and not name.startswith(f"{WORK}/") and (receipt := read_receipt(results, folder)):
            receipts[folder] = receipt
    if not receipts:
        raise TensorbitError(f"{results.address} holds no results of Tensorbit. Name the folder with --results.")
    return receipts


def find_runs(results: Folder, receipts: dict[str, Receipt]) -> list[Run]:
    folders = set()
    for name in results.names(""):
        for pattern in (RECIPE_FOLDER, DISTILL_FOLDER):
            match = pattern.match(name.removeprefix(f"{WORK}/"))
            if match and has_our_name(name) and not name.endswith(".lock"):  # a lock outlives its job
                folders.add(match[0])
    runs = [_read_run(results, receipts, folder) for folder in sorted(folders)]
    attempts = {run.folder: run for run in _attempts(results, receipts, runs)}
    return [attempts.get(run.folder, run) for run in runs]


def jobs_that_read(receipts: dict[str, Receipt], folder: str) -> list[str]:
    """Those that run or judge the model.tbm in this folder. A digest covers names, so no other model has it."""
    if folder not in receipts:
        return []
    return [reader for reader, receipt in receipts.items() if receipt.inputs.get("model") == receipts[folder].digest]


def _read_run(results: Folder, receipts: dict[str, Receipt], folder: str) -> Run:
    file = _shipped_file(results, receipts, folder)
    stamp = results.stamp(f"{folder}/{file}") if folder in receipts else None
    headlines = _headlines(results, receipts, folder) if stamp else {}
    run = Run(folder, folder.split("/")[1].rpartition("-")[0], file, stamp.size if stamp else None, headlines)
    if run.headline:
        run = replace(run, recipe=_recipe(run.headline))
    if run.is_distilled and "distill" not in run.recipe:
        return replace(run, recipe=f"{run.recipe}, distilled")
    return run


def _shipped_file(results: Folder, receipts: dict[str, Receipt], folder: str) -> str:
    export = receipts.get(export_folder(folder))
    for target in TARGETS.values():
        name = f"{folder}/{target.weights_file}"
        if export and name in export.files and results.stamp(name):
            return target.weights_file
    return TENSORBIT.weights_file


def _headlines(results: Folder, receipts: dict[str, Receipt], folder: str) -> dict[str | None, Headline]:
    """A model has a report for each evaluation text, gate and release that it was judged with."""
    reports = []
    for reader in jobs_that_read(receipts, folder):
        if receipts[reader].stage == REPORT.name and (stamp := results.stamp(f"{reader}/headline.json")):
            written = stamp[1]  # a time. A bucket has an ETag here, which only makes the choice stable.
            reports.append((receipts[reader].version, written, reader))
    headlines: dict[str | None, Headline] = {}
    for *_, reader in sorted(reports):
        text = receipts[reader].inputs.get(EVALUATION)
        with suppress(TensorbitError, ValueError):  # it is damaged, and the next run writes it again
            headline = Headline.read(results.fetch(f"{reader}/headline.json"))
            headlines.pop(text, None)
            headlines[text] = headline
    return headlines


def _recipe(headline: Headline) -> str:
    """The reports of earlier releases have no name for it."""
    if headline.recipe:
        return headline.recipe
    settings = [f"sparsity={headline.sparsity}"]
    if headline.bits != SOURCE_BITS:
        settings.append(f"bits={headline.bits}")
    if headline.keep_dense:
        settings.append(f"keep_dense={headline.keep_dense:g}")
    return " ".join([*settings, f"strategy={headline.strategy}"])


def _attempts(results: Folder, receipts: dict[str, Receipt], runs: list[Run]) -> Iterator[Run]:
    """The runs that are attempts at one KL floor, each marked. They differ only in what earlier ones measured."""
    floors: dict[tuple[str, float, str], list[Run]] = defaultdict(list)
    for run in runs:
        settings = _settings(results, run)
        if settings and settings.goal and settings.goal.max_kl:
            first = settings.replace(goal=settings.goal.replace(attempts=[]))
            floor = (run.folder.partition("/")[0], settings.goal.max_kl, first.model_dump_json())
            floors[floor].append(replace(run, attempt=len(settings.goal.attempts) + 1))
    for (_, max_kl, _), tried in floors.items():
        if len(tried) == 1 and tried[0].attempt == 1:
            continue
        kept = []
        for text in {text for run in tried for text in run.headlines}:  # each has had attempts of its own
            judged = [run for run in tried if text in run.headlines]
            passing = [run for run in judged if run.headlines[text].kl_divergence <= max_kl]
            last = max(judged, key=lambda run: run.attempt or 0)
            kept.append(max(passing, key=lambda run: _estimated_kl(results, receipts, run), default=last))
        yield from (replace(run, superseded=run not in kept) for run in tried)


def _settings(results: Folder, run: Run) -> Compression | None:
    """Only model.tbm has them in full, and a listing must not download it."""
    if run.headline is None or isinstance(results, Bucket):
        return None
    try:
        return Compression.model_validate(Container(results.root / run.folder / "model.tbm").provenance["recipe"])
    except (TensorbitError, ValueError, KeyError):
        return None


def _estimated_kl(results: Folder, receipts: dict[str, Receipt], run: Run) -> float:
    for folder, receipt in receipts.items():
        name = f"{folder}/plan.json"
        if receipt.stage == PLAN.name and folder.startswith(f"{run.recipe_folder}/") and results.stamp(name):
            prediction = Plan.read(results.fetch(name)).prediction
            if prediction:
                return prediction.kl / prediction.correction
    return 0.0


def choose_run(results: Folder, runs: list[Run], name: str) -> Run:
    """By its id, or by the path of its folder or its file."""
    chosen = [run for run in runs if _is_named(results, run, name)]
    if not chosen:
        raise TensorbitError(
            f"{name!r} is not a run of {results.address}. Give an id or a path that `tensorbit list` shows, "
            "with the same --results."
        )
    if len(chosen) > 1:
        raise TensorbitError(f"{len(chosen)} runs have the id {name}. Give the path of the one that you mean.")
    return chosen[0]


def _is_named(results: Folder, run: Run, name: str) -> bool:
    if len(name) >= ID_LENGTH and run.key.startswith(name.lower()):
        return True
    path = name.rstrip("/").removesuffix(f"/{run.file}").removesuffix("/model.tbm")
    if path in (run.folder, f"{results.address}/{run.folder}"):
        return True
    return local_path(path) == Path(results.root, run.folder)
