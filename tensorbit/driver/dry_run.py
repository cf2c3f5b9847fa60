"""A dry run: refuse what the run would refuse before its download, and say what it would cost on this machine."""

import os
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorbit.driver.results import Estimate
from tensorbit.driver.timing import measured_speed
from tensorbit.machine import free_memory
from tensorbit.pipeline import resources, steps
from tensorbit.pipeline.forecast import forecast_size, source_bytes
from tensorbit.pipeline.graph import Job
from tensorbit.pipeline.making import CHECK, DOWNLOAD, WINDOWS
from tensorbit.pipeline.session import Session
from tensorbit.planning.inventory import Inventory
from tensorbit.progress import duration, printable, size
from tensorbit.provenance import MOST_ATTEMPTS
from tensorbit.stages.context import JobContext
from tensorbit.storage import Folder

INDENT = " " * 12
LINE_WIDTH = 110


def dry_run(session: Session, pending: Collection[str]) -> Estimate:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    inventories = _rehearse(session, pending)
    root = session.results.root
    resources.require_space(root, session.workload, pending)
    sizes = [forecast_size(session, outcome, inventories) for outcome in session.graph.outcomes]
    jobs = [job for folder, job in session.graph.jobs.items() if folder in pending]
    estimate = Estimate(
        steps=[_label(session, job) for job in jobs],
        file_bytes=[int(forecast.file_bytes) for forecast in sizes],
        seconds=sum(_seconds(session, job) for job in jobs),
        memory_bytes=int(max((resources.expected_memory(job, session.workload) for job in jobs), default=0)),
        disk_bytes=int(resources.disk_needed(root, session.workload, pending)),
    )
    lines = [f"Dry run of {session.graph.model.identity.name}. Nothing is changed.", *_step_lines(session, estimate)]
    for (file_bytes, qualifier), name in zip(sizes, steps.sweep_names(session.recipes), strict=True):
        expected = f"{qualifier} {size(file_bytes)}".strip()
        recipe = f" ({name})" if name else ""
        lines.append(f"size        {expected}, {file_bytes / source_bytes(session):.2f} of the source{recipe}")
    if pending:
        lines += _cost_lines(session, estimate)
    print(printable("\n".join(lines)))
    return estimate


def _rehearse(session: Session, pending: Collection[str]) -> dict[str, Inventory]:
    """Run the jobs that come before the download in a scratch folder. Returns each check's inventory.

    A data set is not fetched, so what it holds is not checked.
    """
    graph = session.graph
    results = session.results
    readers = [job for job in graph.of(WINDOWS.name) if job.user_files and job.folder in pending]
    with TemporaryDirectory() as name:
        scratch = Folder(Path(name))
        weights = Path(graph.of(DOWNLOAD.name)[0].folder).with_name("files")
        (scratch.root / weights).parent.mkdir()
        (scratch.root / weights).symlink_to(results.root / weights)  # so that a finished download serves offline
        for job in [*graph.of(CHECK.name), *readers]:
            output = scratch.root / job.folder
            if job.folder in session.audit.due:
                JobContext(session.request(job).request, scratch, output, threads=1, watched={}).run()
            else:
                for file in results.names(job.folder):
                    results.fetch(file)
                output.symlink_to(results.root / job.folder)
        return {
            job.folder: Inventory.read(scratch.root / job.folder / "inventory.json") for job in graph.of(CHECK.name)
        }


def _seconds(session: Session, job: Job) -> float:
    """As if no two jobs ran at once, since the costly ones take every core."""
    work = session.workload
    device = session.recipe.device if resources.cost(job, work).devices else "cpu"
    threads = resources.threads(job, work, session.workflow._cores or 1)
    return resources.expected_seconds(job, work, measured_speed(device, threads))


def _cost_lines(session: Session, estimate: Estimate) -> Iterator[str]:
    root = session.results.root
    yield f"time        about {duration(estimate.seconds)} on this machine, besides any download"
    yield f"memory      about {size(estimate.memory_bytes)}, and this machine has {size(free_memory())} free"
    yield f"disk        about {size(estimate.disk_bytes)} in {root}, which has {size(resources.free_space(root))} free"
    if any(recipe.goal and recipe.goal.max_kl for recipe in session.recipes):
        yield f"attempts    at most {MOST_ATTEMPTS} to meet max_kl. Each further one adds steps and a model."


def _label(session: Session, job: Job) -> str:
    plan = steps.finished_plan(session.results, job, session.audit.due)
    return steps.describe(job, session.graph, plan, "a shard" if steps.shard_count(job) > 1 else None)


def _step_lines(session: Session, estimate: Estimate) -> list[str]:
    if not estimate.steps:
        return ["steps       none: all is finished"]
    labels = Counter(estimate.steps)
    listed = ", ".join(label if count == 1 else f"{label} ({count} times)" for label, count in labels.items())
    kept = f", and {session.kept_count} finished" if session.kept_count else ""
    text = f"steps       {len(estimate.steps)} to do{kept}: {listed}"
    return textwrap.wrap(text, LINE_WIDTH, subsequent_indent=INDENT, break_on_hyphens=False)
