"""`tensorbit list` and `tensorbit clean`."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorbit.cli.common import Parser, json_on_failure
from tensorbit.pipeline import clean as cleaning
from tensorbit.pipeline.runs import Run, choose_run, find_runs, finished_jobs
from tensorbit.progress import printable, size
from tensorbit.recipe import Recipe
from tensorbit.report.summary import aligned
from tensorbit.storage import Bucket, Folder, open_results


class ListedRun(NamedTuple):
    """A run as `--json` has it."""

    id: str
    model: str
    recipe: str
    file_bytes: int | None
    kl_divergence: float | None
    verdict: str | None
    finished: bool  # whether it has its model.tbm and its report
    attempt: int | None
    superseded: bool
    path: str  # of the file that the target runs
    container: str | None  # the path of model.tbm
    missed_gates: list[str]


def _add_results(parser: Parser) -> None:
    parser.add_argument("--results", default=Recipe.results, help="a folder, or s3://BUCKET/PREFIX (default: results)")


def list_runs(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit list", description="Show past runs, with their sizes and verdicts.")
    _add_results(parser)
    parser.add_argument("--json", action="store_true", help="print one object")
    options = parser.parse(arguments)
    with json_on_failure(options.json):
        results = open_results(options.results)
        runs = find_runs(results, finished_jobs(results))
    if options.json:
        print(json.dumps({"ok": True, "runs": [_listed(results, run)._asdict() for run in runs]}))
    elif runs:
        header = ["id", "model", "recipe", "size", "KL", "verdict", "path"]
        _print_table([header, *(_row(results, run) for run in runs)])
    else:
        print(printable(f"No run in {results.address} has got as far as its plan."))


def _listed(results: Folder, run: Run) -> ListedRun:
    path = f"{results.address}/{run.folder}"
    return ListedRun(
        id=run.id,
        model=run.model,
        recipe=run.recipe,
        file_bytes=run.file_bytes,
        kl_divergence=run.headline.kl_divergence if run.headline else None,
        verdict=run.headline.verdict if run.headline else None,
        finished=run.headline is not None,
        attempt=run.attempt,
        superseded=run.superseded,
        path=path if run.file_bytes is None else f"{path}/{run.file}",
        container=None if run.file_bytes is None else f"{path}/model.tbm",
        missed_gates=run.headline.missed if run.headline else [],
    )


def _row(results: Folder, run: Run) -> list[str]:
    listed = _listed(results, run)
    path = listed.path
    if not isinstance(results, Bucket) and Path(path).is_relative_to(Path.cwd()):
        path = str(Path(path).relative_to(Path.cwd()))
    return [
        run.id,
        run.model,
        f"{run.recipe}, attempt {run.attempt}" if run.attempt else run.recipe,
        "-" if run.file_bytes is None else size(run.file_bytes),
        "-" if listed.kl_divergence is None else f"{listed.kl_divergence:.3g}",
        _verdict(run),
        path,
    ]


def _verdict(run: Run) -> str:
    if run.file_bytes is None:
        return "unfinished"
    verdict = run.headline.verdict if run.headline and run.headline.verdict else "not judged"
    if run.headline and run.headline.missed:  # each sentence opens with its gate's name
        verdict += f", misses {' and '.join(sentence.split()[0] for sentence in run.headline.missed)}"
    return f"{verdict}, superseded" if run.superseded else verdict


def _print_table(rows: list[list[str]], indent: str = "") -> None:
    for line in aligned(rows):
        print(indent + line)


def clean(arguments: list[str]) -> None:
    description = "Free hidden states, statistics and merged shards, or remove runs. Then say what else could be freed."
    parser = Parser(prog="tensorbit clean", description=description)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="remove this run: an id or a path from `tensorbit list`")
    _add_results(parser)
    parser.add_argument(
        "--downloads", action="store_true", help="also free the downloaded weights, and the peers' files"
    )
    parser.add_argument("--unfinished", action="store_true", help="also free the progress of interrupted jobs")
    options = parser.parse(arguments)
    results = open_results(options.results)
    finished_jobs(results)  # refuses someone else's folder, before the lock is put in it
    with cleaning.locked(results):
        _remove_runs(results, options.runs)
        receipts = finished_jobs(results)
        spare = cleaning.spare_files(results, receipts)
        if options.downloads or options.unfinished or not options.runs:
            names = list(spare.intermediates)
            if options.downloads:
                names += spare.downloads
            if options.unfinished:
                names += spare.unfinished
            print(f"Freed {size(cleaning.free(results, names))}.")
        runs = find_runs(results, receipts)
        in_runs = {name for run in runs for name in cleaning.run_files(results, receipts, run)}
        rows = list(_what_else(results, spare, in_runs, options.results))
    print("These could be freed too:" if rows else "There is nothing else to free.")
    _print_table(rows, indent="  ")


def _remove_runs(results: Folder, names: list[str]) -> None:
    """Nothing is removed unless all can be."""
    if not names:
        return
    receipts = finished_jobs(results)
    runs = find_runs(results, receipts)
    named = [choose_run(results, runs, name) for name in names]
    chosen = [run for run in reversed(runs) if run in named]  # a distilled model before the run that holds it
    cleaning.require_unshared(chosen, runs)
    for run in chosen:
        freed = cleaning.remove_run(results, receipts, run)
        print(printable(f"Removed {run.id} ({run.model}, {run.recipe}), and freed {size(freed)}."))
    if any(run.superseded for run in chosen):
        print("Later attempts were planned from a superseded one, so the same `tensorbit run` would make it again.")


def _what_else(results: Folder, spare: cleaning.SpareFiles, in_runs: set[str], address: str) -> Iterator[list[str]]:
    where = "" if address == Recipe.results else f" --results {shlex.quote(address)}"
    for what, names, command in (
        ("intermediate files", spare.intermediates, f"tensorbit clean{where}"),
        ("downloaded weights", spare.downloads, f"tensorbit clean --downloads{where}"),
        ("unfinished work", spare.unfinished, f"tensorbit clean --unfinished{where}"),
        ("runs", in_runs, f"tensorbit clean ID{where}, with an id from tensorbit list{where}"),
    ):
        if count := cleaning.bytes_in(results, names):
            yield [size(count), what, command]
