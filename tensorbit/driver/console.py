"""What a run prints: our progress and warnings, then the summary or one message. Snakemake's lines go to its log."""

import logging
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from snakemake_interface_logger_plugins.common import LogEvent

from tensorbit.errors import DiskFull, TensorbitError, explained, say
from tensorbit.evaluate.results import Headline, Quality
from tensorbit.models import tasks
from tensorbit.pipeline import events, steps
from tensorbit.pipeline.definitions import export_folder
from tensorbit.pipeline.events import State
from tensorbit.pipeline.graph import Outcome
from tensorbit.pipeline.inputs import SourceModel
from tensorbit.pipeline.session import Session
from tensorbit.progress import tolerate_any_locale
from tensorbit.provenance import MOST_ATTEMPTS
from tensorbit.targets import TARGETS, Target

SNAKEMAKE = logging.getLogger("snakemake.logging")
REQUIRED_INPUTS = {  # of tb-run, for the tasks that its default prompt does not serve
    tasks.SCORES: "--prompt 'A question?' --passage 'A text that may answer it.'",
    tasks.IMAGES: "--image PICTURE",
}
AGAIN = "Run the same command to go on: finished work is kept."
PLANNED_AGAIN = "TENSORBIT_PLANNED_AGAIN"  # in the environment, since plain Snakemake starts a new process for that


def _command_for(model: SourceModel, target: Target) -> str:
    """An embedder or a reranker may keep the chat template of the model that it was made from, but cannot chat."""
    if model.task == tasks.LANGUAGE and model.chat and target.chat_command:
        return target.chat_command
    if model.task in REQUIRED_INPUTS and not target.is_export:
        return f"{target.command} {REQUIRED_INPUTS[model.task]}"
    return target.command


class PlanAgain(BaseException):
    """The same command must run again, for a corrected plan. Snakemake lets this pass."""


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
        self.interrupted = False
        self.job_failed = False
        self.hidden_errors: list[str] = []
        self.planned_again = bool(os.environ.pop(PLANNED_AGAIN, ""))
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

    def begin(self, pending: dict[int, str]) -> None:
        """Call before the first job starts."""
        session = self.session
        self.pending = pending
        self.recipe_names = steps.recipe_of_jobs(session.graph, session.recipes)
        if self.planned_again or not pending:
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
        """Around a dry run, of which Snakemake's errors are all that is shown."""
        self.running = True
        try:
            yield
        finally:
            self.running = False
            for text in self.hidden_errors:
                say(text)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Around a run. It ends with the summary, or with one message."""
        logging.raiseExceptions = False  # Snakemake's log may lie on a full disk
        self.running = True
        try:
            with self._noting_ctrl_c():
                yield
        except (Exception, KeyboardInterrupt):
            if cause := self._cause():
                raise TensorbitError(cause) from None
            for text in self.hidden_errors:
                say(text)
            raise
        finally:
            self.running = False
        self._plan_again_if_needed()
        self._summarise()
        self._enforce_gates()

    @contextmanager
    def _noting_ctrl_c(self) -> Iterator[None]:
        """Snakemake catches the KeyboardInterrupt, and ends as if a job had failed."""

        def interrupt(_number: int, _frame: FrameType | None) -> None:
            self.interrupted = True
            raise KeyboardInterrupt

        previous = signal.getsignal(signal.SIGINT)
        if previous != signal.SIG_IGN:  # as in a shell's background job
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _cause(self) -> str | None:
        """Why the run failed, from its jobs' last events. None if it is not of their making."""
        session = self.session
        if not session.lock:
            return None
        unfinished = [event for folder in session.started if (event := events.last_event(session.results, folder))]
        states = {event.state for event in unfinished}
        if messages := [event.message for event in unfinished if event.state == State.FAILED and event.message]:
            return "\nerror: ".join(dict.fromkeys(messages))
        if State.DISK_FULL in states or self._disk_is_full():
            return str(DiskFull())
        if self.interrupted or State.INTERRUPTED in states:
            return f"Interrupted. {AGAIN}"
        for event in unfinished:
            if self.job_failed and event.state == State.RUNNING:
                return self._death(event)
        return None

    def _death(self, event: events.Event) -> str:
        stage = self.session.graph.jobs[event.folder].stage
        if event.message:
            crash_report = events.event_file(self.session.results, event.folder, event.state)
            return f"{stage} crashed: {event.message.splitlines()[0]}. {crash_report} has the details."
        wanted = "memory or time" if self.session.cluster else "memory"
        return f"{stage} was killed, most likely for want of {wanted}. Free some, or lower sequence_length. {AGAIN}"

    def _disk_is_full(self) -> bool:
        """Snakemake writes in the working folder."""
        try:
            for folder in (self.session.results.root, "."):
                with explained(), tempfile.TemporaryFile(dir=folder) as file:
                    file.write(bytes(1 << 16))
        except TensorbitError as error:
            return isinstance(error, DiskFull)
        return False

    def _plan_again_if_needed(self) -> None:
        session = self.session
        superseded = [one for one in session.superseded() if one.outcome.quality in session.finished]
        for outcome, attempt, next_attempt in superseded:
            kl = Quality.read(session.results.fetch(f"{outcome.quality}/quality.json")).kl_divergence
            measured = f"The KL divergence came out at {kl:.3g}, for max_kl={session.recipe.max_kl:g}"
            if next_attempt > attempt:
                sequel = f"Correcting the plan: attempt {next_attempt} of at most {MOST_ATTEMPTS}."
            else:
                sequel = f"That is no better, so attempt {next_attempt} is kept."
            say(f"{measured}{self._recipe(outcome.quality)}. {sequel}")
        if superseded and session.forced:
            raise TensorbitError("Run the command again without forcing any job, to follow the corrected plan.")
        if superseded:
            os.environ[PLANNED_AGAIN] = "1"
            raise PlanAgain

    def _read(self, folder: str, name: str) -> str:
        return self.session.results.fetch(f"{folder}/{name}").read_text("utf-8")

    def _summarise(self) -> None:
        session = self.session
        if not session.started and not self.planned_again:
            say("Nothing to be done.")
        tolerate_any_locale()
        for outcome, name in zip(session.graph.outcomes, steps.sweep_names(session.recipes), strict=True):
            self._print_outcome(outcome, name)
        comparison = session.graph.comparison
        if comparison in session.finished:
            print(f"\ncomparison  {session.results.address}/{comparison}/comparison.tsv, and comparison.html beside it")
            print(self._read(comparison, "summary.txt"))
        sys.stdout.flush()

    def _print_outcome(self, outcome: Outcome, sweep_name: str) -> None:
        address = self.session.results.address
        finished = self.session.finished
        model = outcome.model if outcome.model in finished else outcome.one_shot
        if model not in finished:
            return
        print()
        if sweep_name:
            print(f"recipe      {sweep_name}")
        if outcome.report in finished:
            lines = self._read(outcome.report, "summary.txt").split("\n")
            if sweep_name:  # the comparison gives the advice
                lines = [line for line in lines if not line.startswith(("try ", "recipe "))]
            print("\n".join(lines))
            print(f"report      {address}/{outcome.report}/report.html")
        print(f"model       {address}/{model}/model.tbm")
        if model != outcome.one_shot:
            print(f"one-shot    {address}/{model}/one-shot.tbm")
        self._print_command(model)

    def _print_command(self, model_folder: str) -> None:
        """For results in a bucket, it names the copy on this machine."""
        session = self.session
        target = TARGETS[session.recipe.target]
        if target.is_export:
            if export_folder(model_folder) not in session.finished:
                return
            print(f"export      {session.results.address}/{model_folder}/{target.outputs[0]}")
        file = session.results.root / model_folder / target.weights_file
        if file.exists():
            command = _command_for(session.graph.model, target)
            print(f"run it      {command.format(file=shlex.quote(str(file)), folder=shlex.quote(str(file.parent)))}")

    def _enforce_gates(self) -> None:
        """A sweep looks for a recipe that passes, so it fails only if none does."""
        session = self.session
        missed = []
        for outcome in session.graph.outcomes:
            if outcome.report in session.finished & session.wanted:
                missed.append(Headline.read(session.results.fetch(f"{outcome.report}/headline.json")).missed)
        if missed and all(missed):
            subject = "The model misses a gate" if len(missed) == 1 else "Every recipe misses a gate. For the first"
            raise TensorbitError(f"{subject}: {'; '.join(missed[0])}. All files are kept.")
