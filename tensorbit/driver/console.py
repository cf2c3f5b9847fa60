"""What a run prints while it works: a line for each step. Snakemake's own lines go to its log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from snakemake_interface_logger_plugins.common import LogEvent

from tensorbit.errors import say
from tensorbit.pipeline import events, steps
from tensorbit.pipeline.session import Session
from tensorbit.provenance import MOST_ATTEMPTS

SNAKEMAKE = logging.getLogger("snakemake.logging")


def only_errors(record: logging.LogRecord) -> bool:
    """A filter for what Snakemake says at every start, before it builds its graph."""
    return record.levelno >= logging.ERROR


class Console(logging.Filter):
    """If it is `quiet`, it keeps Snakemake's lines from the terminal while jobs run."""

    def __init__(self, session: Session, quiet: bool) -> None:
        super().__init__()
        self.session = session
        self.quiet = quiet
        self.planning = False  # whether Snakemake has begun to build its graph
        self.running = False
        self.job_failed = False
        self.hidden_errors: list[str] = []
        self.pending: dict[int, str] = {}  # the folders of our jobs that are to run, by Snakemake's ids
        self.step_numbers: dict[str, int] = {}  # by folder, in the order in which they started
        self.recipe_names: dict[str, str] = {}  # by folder, in a sweep
        SNAKEMAKE.removeFilter(only_errors)
        for handler in SNAKEMAKE.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        event = getattr(record, "event", None)
        if event == LogEvent.JOB_ERROR:
            self.job_failed = True
        if event == LogEvent.JOB_STARTED:
            for job_id in sorted(self.pending.keys() & vars(record)["jobs"]):
                self._announce_step(self.pending[job_id])
        if self.quiet and not (self.planning or self.running):
            return only_errors(record)
        is_hidden = self.quiet and self.running
        if is_hidden and record.levelno >= logging.ERROR:
            self.hidden_errors.append(record.getMessage())
        return not is_hidden

    def begin(self, pending: dict[int, str], is_sequel: bool) -> None:
        """Call before the first job starts."""
        session = self.session
        self.pending = pending
        self.recipe_names = steps.recipe_of_jobs(session.graph, session.recipes)
        if is_sequel or not pending:
            return
        if session.kept_count:
            say(f"Keeping {session.kept_count} finished of {len(session.graph.jobs)} steps.")
        for outcome in session.graph.outcomes:
            attempt = steps.attempt_number(session.graph, outcome)
            if attempt > 1 and outcome.quality in pending.values():
                say(f"Going on with attempt {attempt} of at most {MOST_ATTEMPTS}{self._recipe(outcome.quality)}.")

    def _announce_step(self, folder: str) -> None:
        session = self.session
        job = session.graph.jobs[folder]
        retry = ", again" if folder in self.step_numbers else ""
        number = self.step_numbers.setdefault(folder, len(self.step_numbers) + 1)
        events.assign_step(session.results, folder, number)
        plan = steps.written_plan(session.results, job)
        label = steps.describe(job, session.graph, plan)
        say(f"step {number} of {len(self.pending)}{retry}: {label}{self._recipe(folder)}")

    def _recipe(self, folder: str) -> str:
        name = self.recipe_names.get(folder)
        return f" ({name})" if name else ""

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """Around a run or a dry run. Snakemake's errors wait for `show_errors`."""
        self.running = True
        try:
            yield
        finally:
            self.running = False

    def show_errors(self) -> None:
        for text in self.hidden_errors:
            say(text)
