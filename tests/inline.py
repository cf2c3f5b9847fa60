"""`tensorbit run` with the real Snakemake and rules, but each job's script called in this process, which is quick."""

import io
import sys
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from snakemake.executors import local

from tensorbit import TensorbitError
from tensorbit.cli import main
from tensorbit.driver import hooks
from tensorbit.stages import job


class Tee(io.StringIO):
    def __init__(self):
        super().__init__()
        self.real = sys.stderr

    def write(self, text):
        self.real.write(text)
        return super().write(text)


@contextmanager
def jobs():
    """Within it, any run's jobs are called in this process. Yields what was seen of them."""
    seen = SimpleNamespace(ran=[], made=[], session=None)
    call_stage, open_session = job.RuleRun.call_stage, hooks.open_session

    def run_here(executor, task):
        rule, inputs, outputs, params, _, threads, _, log, benchmark, *_ = executor.job_args_and_prepare(task)
        seen.ran.append(rule.name)
        status = job.run_rule(SimpleNamespace(input=inputs, output=outputs, params=params, threads=threads, log=log))
        future = Future()
        if status:
            future.set_exception(RuntimeError(f"exit status {status}"))
        else:
            future.set_result(Path(benchmark).write_text("s\n0\n"))
        return future

    def run_job(executor, task, real=local.Executor.run_single_job):
        return run_here(executor, task) if task.is_script else real(executor, task)

    def note_stage(run):
        seen.made.append(run.job.stage)
        call_stage(run)

    def remember(*arguments):
        seen.session = open_session(*arguments)
        return seen.session

    with (
        patch.object(local.Executor, "run_single_job", run_job),
        patch.object(job.RuleRun, "call_stage", note_stage),
        patch.object(hooks, "open_session", remember),
    ):
        yield seen


def snakemake(words):
    """Raises the run's message as a TensorbitError."""
    with jobs() as seen, redirect_stderr(Tee()) as said:
        try:
            status = main.main(words)
        except SystemExit as stop:
            status = stop.code
    if status:
        raise TensorbitError(said.getvalue().partition("error: ")[2].strip() or said.getvalue())
    return seen


if __name__ == "__main__":
    print("made:", *snakemake(sys.argv[1:]).made)
