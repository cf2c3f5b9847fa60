"""What `tensorbit run -n` prints: the steps, the size of the result, and the disk that it takes."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator

from tensorbit.pipeline import resources, steps
from tensorbit.pipeline.forecast import forecast_size, source_bytes
from tensorbit.pipeline.session import Session
from tensorbit.progress import printable, size
from tensorbit.provenance import MOST_ATTEMPTS

INDENT = " " * 12
LINE_WIDTH = 110


def print_dry_run(session: Session, pending: Collection[str]) -> None:
    print(printable("\n".join(_lines(session, pending))))


def _lines(session: Session, pending: Collection[str]) -> Iterator[str]:
    yield f"Dry run of {session.graph.model.identity.name}. Nothing is changed."
    yield from _step_lines(session, pending)
    for outcome, name in zip(session.graph.outcomes, steps.sweep_names(session.recipes), strict=True):
        file_bytes, qualifier = forecast_size(session, outcome)
        expected = f"{qualifier} {size(file_bytes)}".strip()
        recipe = f" ({name})" if name else ""
        yield f"size        {expected}, {file_bytes / source_bytes(session):.2f} of the source{recipe}"
    if not pending:
        return
    root = session.results.root
    needed = resources.disk_needed(root, session.workload, pending)
    free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
    verdict = "has only" if needed > free else "has"
    yield f"disk        about {size(needed)} in {root}, which {verdict} {size(free)} free"
    if any(recipe.goal and recipe.goal.max_kl for recipe in session.recipes):
        yield f"attempts    at most {MOST_ATTEMPTS} to meet max_kl. Each further one adds steps and a model."


def _step_lines(session: Session, pending: Collection[str]) -> list[str]:
    if not pending:
        return ["steps       none: all is finished"]
    labels: Counter[str] = Counter()
    for folder, job in session.graph.jobs.items():
        if folder in pending:
            plan = steps.finished_plan(session.results, job, session.audit.due)
            part = "a shard" if steps.shard_count(job) > 1 else None
            labels[steps.describe(job, session.graph, plan, part)] += 1
    listed = ", ".join(label if count == 1 else f"{label} ({count} times)" for label, count in labels.items())
    kept = f", and {session.kept_count} finished" if session.kept_count else ""
    text = f"steps       {len(pending)} to do{kept}: {listed}"
    return textwrap.wrap(text, LINE_WIDTH, subsequent_indent=INDENT, break_on_hyphens=False)
