"""Attach a Session to Snakemake's workflow.

Its own handlers do not serve: it has none before the graph is built, skips them when there is nothing
to do, and ignores those of a module. So three of the workflow's methods are wrapped.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorbit.cli.console import Console
from tensorbit.errors import TensorbitError, explained, say
from tensorbit.pipeline.keys import Job
from tensorbit.pipeline.session import Session
from tensorbit.progress import printable
from tensorbit.recipe import TEXT_KEYS


@contextmanager
def _refusing() -> Iterator[None]:
    """Snakemake would wrap any exception from here in a traceback."""
    try:
        with explained():
            yield
    except TensorbitError as error:
        say(printable(f"error: {error}"))
        sys.exit(1)


def _as_typed(config: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """`--config` reads `prompt="Q: why"` as a mapping and `007` as a number. Take the text as typed."""
    typed, inside = {}, False
    for argument in arguments:
        key, _, value = argument.partition("=")
        inside = key in ("--config", "-C") if argument.startswith("-") else inside
        if inside and key in TEXT_KEYS:
            typed[key] = value if value or key == "prompt" else None
    return {**config, **typed}


def open_session(config: dict[str, Any], workflow: Any) -> Session:
    imported, storage = not workflow.modifier.is_main_snakefile(), workflow.storage_settings
    config = dict(config) if imported else _as_typed(config, sys.argv)
    with _refusing():
        if storage.default_storage_provider and "://" not in str(results := config.get("results") or "results"):
            config["results"] = f"{storage.default_storage_prefix}/{results}"
        session = Session(config, workflow)
        session.results.connect()
    _Hooks(session, workflow, Console(session, quiet=not (imported or workflow.output_settings.verbose)))
    return session


def download_key(session: Session) -> str:
    """Linting needs no model, and so no network."""
    with _refusing():
        return "key" if "--lint" in sys.argv else session.download_key


class _Hooks:
    def __init__(self, session: Session, workflow: Any, console: Console) -> None:
        self.session, self.workflow, self.console = session, workflow, console
        self.running, self.scope = False, workflow.globals
        workflow.execute = partial(self.execute, workflow.execute)
        workflow._prepare_dag = partial(self.prepare, workflow._prepare_dag)

    def execute(self, original: Callable[..., Any], **options: Any) -> Any:
        self.running = self.workflow.is_main_process and not options["executor_plugin"].common_settings.dryrun_exec
        if not self.running:
            return original(**options)
        self.workflow._onstart = partial(self.start, self.workflow._onstart)
        try:
            with _refusing(), self.console.reporting():
                try:
                    return original(**options)
                finally:
                    self._finish()
        finally:
            if self.session.lock:
                self.session.lock.release()

    def _finish(self) -> None:
        if self.session.lock and self.workflow.dag is not None:
            self.session.wanted = set(self._folders(self.workflow.dag.jobs))
            with suppress(OSError):  # a full disk: the next run tidies up
                self.session.finish(self._folders(self.workflow.dag.finished_jobs))

    def prepare(self, original: Callable[..., None], **options: Any) -> None:
        session, settings = self.session, self.workflow.dag_settings
        with _refusing():
            self.rules = {
                Path(rule.log[0]).name.partition("-")[0]: rule
                for rule in self.workflow.rules
                if rule.params.get("job") is self.scope["order"]
            }
            session.outputs = {folder: self._outputs(job) for folder, job in session.plan.jobs.items()}
            settings.targets = {file for target in settings.targets for file in self._files(target, by_name=True)}
            settings.forcerun = {file for target in settings.forcerun for file in self._files(target)}
            settings.until = {file for target in settings.until for file in self._files(target)}
            original(**options)
            dag = self.workflow.dag
            if not self.workflow.is_main_process:  # a twin may have finished while this job was queued
                for target in settings.target_jobs:
                    if any(rule.name == target.rulename for rule in self.rules.values()):
                        session.shield(session.job(target.wildcards_dict).folder)
                return
            forced = [job.folder for job in session.plan.jobs.values() if self.rules[job.stage] in dag.forcerules]
            unusable = session.examine(
                self.running, forced + self._owners(dag.forcefiles), self._owners(dag.targetfiles)
            )
            dag.forcefiles.update(f"{session.seen}/{name}" for name in unusable)

    def start(self, original: Callable[..., None], log: Any) -> None:
        # The graph is cut by now. A job that stayed marked would block another of its rule that comes after it.
        self.workflow.dag.untilrules, self.workflow.dag.untilfiles = set(), set()
        self.session.start(self._folders(self.workflow.dag.needrun_jobs()))
        original(log)

    def _outputs(self, job: Job) -> list[str]:
        model, recipe, *_ = job.folder.split("/")
        wildcards = {"model": model, "recipe": recipe, "label": recipe.rpartition("-")[0], "key": job.folder[-12:]}
        files, _ = self.rules[job.stage].expand_output({**wildcards, "shard": str(job.settings.get("shard"))})
        return [os.path.relpath(file, self.session.seen) for file in files]

    def _files(self, target: str, by_name: bool = False) -> list[str]:
        """As the rules spell them: the files of a stage's jobs, or one file however it is written."""
        session = self.session
        names = [
            name
            for folder, job in session.plan.jobs.items()
            for name in session.outputs[folder]
            if (by_name and target == self.rules[job.stage].name)
            or target.rstrip("/") == f"{session.results.address}/{name}"
            or Path(target).resolve() == session.results.root / name
        ]
        if not names and by_name and any(rule.name == target for rule in self.rules.values()):
            raise TensorbitError(f"These settings need no {target} job. Choose another target.")
        return [f"{session.seen}/{name}" for name in names] or [target]

    def _owners(self, files: set[str]) -> list[str]:
        names = {os.path.relpath(file, self.session.seen) for file in files}
        return [folder for folder, outputs in self.session.outputs.items() if names.intersection(outputs)]

    def _folders(self, jobs: Any) -> list[str]:
        return [self.session.job(job.wildcards).folder for job in jobs if job.rule in self.rules.values()]
