"""What a run prints: our progress and warnings, then the summary or one message. Snakemake's lines go to its log."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensorbit.artifacts import read_json
from tensorbit.errors import DiskFull, TensorbitError, say
from tensorbit.pipeline.integrity import error_file
from tensorbit.pipeline.session import Session
from tensorbit.progress import tolerate_any_locale
from tensorbit.stages.job import DISK_FULL

SNAKEMAKE = logging.getLogger("snakemake.logging")
AGAIN = "Run the same command to go on: finished work is kept."


def is_news(record: logging.LogRecord) -> bool:
    """Snakemake says these at every start."""
    return not re.match("Assuming unrestricted|Config file .* is extended", record.getMessage())


class Console(logging.Filter):
    def __init__(self, session: Session, quiet: bool) -> None:
        super().__init__()
        self.session, self.quiet, self.running = session, quiet, False
        self.errors: list[str] = []
        for handler in SNAKEMAKE.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if self.running and (record.levelno >= logging.ERROR or "erminating" in text):
            self.errors.append(text)
        return not (self.quiet and (self.running or not is_news(record)))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        self.running, logging.raiseExceptions = True, False  # Snakemake's log may lie on a full disk
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if (cause := self._cause(error)) is None:
                for text in self.errors if self.quiet else ():
                    say(text)
                raise
            raise TensorbitError(cause) from None
        finally:
            self.running = False
        self._summarise()
        self._enforce_gates()

    def _cause(self, error: BaseException) -> str | None:
        """None if the failure is not of our jobs' making."""
        if not self.session.lock:
            return None
        files = [error_file(self.session.results, folder) for folder in self.session.started]
        if messages := [path.read_text("utf-8") for path in files if path.is_file() and path.stat().st_size]:
            return "\nerror: ".join(dict.fromkeys(messages))
        seen = "\n".join([*self.errors, str(error)])
        if re.search(f"exit status {DISK_FULL}|No space left|Disk quota", seen):
            return str(DiskFull())
        if isinstance(error, KeyboardInterrupt) or re.search("erminating|SIGINT|exit status 130", seen):
            return f"Interrupted. {AGAIN}"
        if re.search("SIGKILL|exit status 137|OUT_OF_MEMORY", seen):
            job = found[1] if (found := re.search(r"Error in rule (\w+)", seen)) else "A job"
            return f"{job} was killed, most likely for want of memory. Free some, or lower sequence_length. {AGAIN}"
        return None

    def _summarise(self) -> None:
        results, plan = self.session.results, self.session.plan
        done = [job for job in plan.jobs.values() if job.folder in self.session.finished]
        if not self.session.started:
            say("Nothing to be done.")
        tolerate_any_locale()
        distilled = [job for job in done if job.stage == "distill"]
        starts = [job.needs["start"] for job in distilled]
        for job in [*(job for job in done if job.stage == "merge" and job.folder not in starts), *distilled]:
            print()
            for report in (other for other in done if other.stage == "report" and other.needs["model"] == job.folder):
                print(results.fetch(f"{report.folder}/summary.txt").read_text("utf-8"))
                print(f"report      {results.address}/{report.folder}/report.html")
            print(f"model       {results.address}/{job.folder}/model.tbm")
            if job in distilled:
                print(f"one-shot    {results.address}/{job.folder}/one-shot.tbm")
        for job in (job for job in done if job.stage == "compare"):
            print(f"\ncomparison  {results.address}/{job.folder}/comparison.tsv, and comparison.html beside it")
            print(results.fetch(f"{job.folder}/summary.txt").read_text("utf-8"))
        sys.stdout.flush()

    def _enforce_gates(self) -> None:
        """A sweep looks for a recipe that passes, so it fails only if none does."""
        session = self.session
        reports = [job.folder for job in session.plan.of("report") if job.folder in session.finished & session.wanted]
        missed = [read_json(session.results.fetch(f"{folder}/headline.json"))["missed"] for folder in reports]
        if missed and all(missed):
            subject = "The model misses a gate" if len(missed) == 1 else "Every recipe misses a gate. For the first"
            raise TensorbitError(f"{subject}: {'; '.join(missed[0])}. All files are kept.")
