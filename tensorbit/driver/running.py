"""Run a config to its end: start Snakemake, start it again for each corrected plan, and gather the results."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorbit.driver.arguments import snakemake_arguments
from tensorbit.driver.launch import Launch, start
from tensorbit.driver.results import Estimate, Result, location, result_of
from tensorbit.driver.summary import print_summary
from tensorbit.errors import TensorbitError, explained, say
from tensorbit.evaluate.results import Quality
from tensorbit.pipeline import steps
from tensorbit.pipeline.session import Session
from tensorbit.provenance import MOST_ATTEMPTS
from tensorbit.recipe import require_known

if TYPE_CHECKING:
    import pandas as pd


def run(flags: Sequence[str], settings: Mapping[str, Any]) -> "Result | pd.DataFrame | Estimate | None":
    """None if the flags ask Snakemake for something else than a run, such as `--dag`."""
    require_known(settings)
    with explained():
        launch = start(Launch(snakemake_arguments(flags), {key: _plain(value) for key, value in settings.items()}))
        if launch.session and launch.pending is not None:
            from tensorbit.driver.dry_run import dry_run

            return dry_run(launch.session, launch.pending)
        if launch.session is None:
            return None
        session = follow_corrections(launch)
        results = results_of(session)
    return results[0] if len(results) == 1 else _table(session, results)


def _plain(value: object) -> object:
    """As a config file could hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy's and pandas' numbers and arrays
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def follow_corrections(launch: Launch) -> Session:
    """Run again until no plan for a KL floor needs correcting, and then print the summary."""
    session = launch.session
    assert session is not None
    is_idle = not session.started
    while _needs_correction(session):
        session = start(replace(launch, is_sequel=True, session=None)).session
        assert session is not None
        is_idle = False
    if is_idle:
        say("Nothing to be done.")
    print_summary(session)
    return session


def _needs_correction(session: Session) -> bool:
    superseded = [one for one in session.superseded() if one.outcome.quality in session.finished]
    names = steps.recipe_of_jobs(session.graph, session.recipes)
    for outcome, attempt, next_attempt in superseded:
        kl = Quality.read(session.results.fetch(f"{outcome.quality}/quality.json")).kl_divergence
        recipe = f" ({names[outcome.quality]})" if names.get(outcome.quality) else ""
        if next_attempt > attempt:
            sequel = f"Correcting the plan: attempt {next_attempt} of at most {MOST_ATTEMPTS}."
        else:
            sequel = f"That is no better, so attempt {next_attempt} is kept."
        say(f"The KL divergence came out at {kl:.3g}, for max_kl={session.recipe.max_kl:g}{recipe}. {sequel}")
    if superseded and session.forced:
        raise TensorbitError("Run the command again without forcing any job, to follow the corrected plan.")
    return bool(superseded)


def results_of(session: Session) -> list[Result]:
    names = steps.sweep_names(session.recipes)
    return [result_of(session, outcome, name) for outcome, name in zip(session.graph.outcomes, names, strict=True)]


def gate_failure(missed_gates: Sequence[Sequence[str]]) -> str:
    """From those of each recipe. A sweep looks for a recipe that passes, so it fails only if none does."""
    if not all(missed_gates):
        return ""
    subject = "The model misses a gate" if len(missed_gates) == 1 else "Every recipe misses a gate. For the first"
    return f"{subject}: {'; '.join(missed_gates[0])}. All files are kept."


def _table(session: Session, results: list[Result]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame([vars(result) for result in results])
    comparison = session.graph.comparison
    table.attrs["folder"] = location(session, comparison) if comparison and comparison in session.finished else None
    return table
