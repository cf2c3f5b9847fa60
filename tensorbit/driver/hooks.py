"""Attach a Session to Snakemake's workflow.

Its own handlers do not serve: it has none before the graph is built, skips them when there is nothing
to do, and ignores those of a module. So three of the workflow's methods are wrapped.
"""

import itertools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from tensorbit.driver.console import Console
from tensorbit.driver.failures import INTERRUPTED, cause_of_failure
from tensorbit.driver.launch import CURRENT, Launch, Refusal
from tensorbit.driver.running import follow_corrections, gate_failure, results_of
from tensorbit.errors import BAD_INPUT, MISSED_GATE, TensorbitError, explained, say
from tensorbit.pipeline.builder import KEY_LENGTH
from tensorbit.pipeline.graph import Job
from tensorbit.pipeline.session import Session
from tensorbit.progress import printable
from tensorbit.recipe import TEXT_KEYS, Recipe


@contextmanager
def _refusing() -> Iterator[None]:
    """Snakemake would wrap any exception from here in a traceback. Under plain `snakemake`, nobody else takes it."""
    try:
        with explained():
            yield
    except TensorbitError as error:
        if CURRENT.get():
            raise Refusal(error) from None
        say(printable(f"error: {error}"))
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        if CURRENT.get():
            raise
        sys.exit(128 + signal.SIGINT)


def _launch() -> Launch:
    return CURRENT.get() or Launch(sys.argv[1:])


def _as_typed(config: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """`--config` reads `prompt="Q: why"` as a mapping and `007` as a number. Take the text as typed."""
    config = dict(config)
    follows_config_flag = False
    for argument in arguments:
        key, _, value = argument.partition("=")
        if argument.startswith("-"):
            follows_config_flag = key in ("--config", "-C")
        elif follows_config_flag and key in TEXT_KEYS:
            config[key] = value if value or key == "prompt" else None
    return config


def open_session(config: dict[str, Any], workflow: Any) -> Session:
    imported = not workflow.modifier.is_main_snakefile()
    launch = _launch()
    config = dict(config) if imported else _as_typed(config, launch.arguments) | launch.settings
    storage = workflow.storage_settings
    results = config.get("results") or Recipe.results
    if storage.default_storage_provider and "://" not in str(results):
        config["results"] = f"{storage.default_storage_prefix}/{results}"
    with _refusing():
        session = Session(config, workflow)
        session.results.connect()
    quiet = not (imported or workflow.output_settings.verbose)
    _Hooks(session, workflow, Console(session, quiet), launch)
    return session


def download_key(session: Session) -> str:
    """Linting needs no model, and so no network."""
    with _refusing():
        return "key" if "--lint" in _launch().arguments else session.download_key


def is_from_hub(session: Session) -> bool:
    """Whether any of the source is downloaded."""
    with _refusing():
        return "--lint" in _launch().arguments or bool(session.graph.model.downloads)


class _Hooks:
    def __init__(self, session: Session, workflow: Any, console: Console, launch: Launch) -> None:
        self.launch = launch
        self.session = session
        self.workflow = workflow
        self.console = console
        self.scope = workflow.globals  # of our Snakefile, even if another imports it
        self.running = False
        self.interrupted = False
        self.rules: dict[str, Any] = {}  # ours, by stage
        workflow.execute = partial(self.execute, workflow.execute)
        workflow._prepare_dag = partial(self.prepare, workflow._prepare_dag)

    def execute(self, original: Callable[..., Any], **options: Any) -> Any:
        self.running = self.workflow.is_main_process and not options["executor_plugin"].common_settings.dryrun_exec
        if self.running:
            self._run(partial(original, **options))
        elif self.workflow.is_main_process:
            self._dry_run(partial(original, **options))
        else:
            return original(**options)
        self.launch.session = self.session
        if not CURRENT.get():
            self._conclude()

    def _run(self, execute: Callable[[], object]) -> None:
        """It ends well, or with one message."""
        self.workflow._onstart = partial(self.start, self.workflow._onstart)
        logging.raiseExceptions = False  # Snakemake's log may lie on a full disk
        with _refusing():
            try:
                with self.console.hiding(), self._noting_ctrl_c():
                    try:
                        execute()
                    finally:
                        self._finish()
            except (Exception, KeyboardInterrupt):
                if self.interrupted:
                    say(f"error: {INTERRUPTED}")
                    raise KeyboardInterrupt from None
                if cause := cause_of_failure(self.session, self.console.job_failed):
                    raise TensorbitError(cause) from None
                self.console.show_errors()
                raise
            finally:
                if self.session.lock:
                    self.session.lock.release()

    @contextmanager
    def _noting_ctrl_c(self) -> Iterator[None]:
        """Snakemake catches the KeyboardInterrupt, and ends as if a job had failed."""

        def interrupt(_number: int, _frame: FrameType | None) -> None:
            self.interrupted = True
            raise KeyboardInterrupt

        previous = signal.getsignal(signal.SIGINT)
        is_ignored = previous in (signal.SIG_IGN, None)  # as in a shell's background job
        if is_ignored or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _dry_run(self, execute: Callable[[], object]) -> None:
        try:
            with self.console.hiding():
                execute()
        finally:
            self.console.show_errors()
        self.launch.pending = self._folders(self.workflow.dag.needrun_jobs(exclude_finished=False))

    def _conclude(self) -> None:
        """Under plain `snakemake`, do what `tensorbit.run` does when Snakemake has ended."""
        with _refusing():
            if self.launch.pending is not None:
                from tensorbit.driver.dry_run import dry_run

                dry_run(self.session, self.launch.pending)
                return
            # Snakemake has moved to its --directory by now, so a further start is given whole paths.
            paths = ["--directory", Path.cwd(), "--snakefile", self.workflow.main_snakefile]
            if config_files := self.workflow.config_settings.configfiles:
                paths += ["--configfile", *config_files]
            self.launch.arguments += map(str, paths)
            results = results_of(follow_corrections(self.launch))
        if failure := gate_failure([result.missed_gates for result in results]):
            say(printable(f"error: {failure}"))
            sys.exit(MISSED_GATE)

    def _finish(self) -> None:
        if self.session.lock and self.workflow.dag is not None:
            self.session.wanted = set(self._folders(self.workflow.dag.jobs))
            with suppress(OSError):  # a full disk: the next run tidies up
                self.session.finish(self._folders(self.workflow.dag.finished_jobs))

    def prepare(self, original: Callable[..., None], **options: Any) -> None:
        """Around the building of Snakemake's graph."""
        self.console.planning = True
        with _refusing():
            self._find_rules()
            self._spell_out_targets()
            original(**options)
            if self.workflow.is_main_process:
                self._examine()
            else:
                self._shield_targets()

    def _find_rules(self) -> None:
        """A workflow that imports ours renames the rules, but their logs still start with the stage's name."""
        for rule in self.workflow.rules:
            if rule.params.get("job") is self.scope["job_request"]:
                stage = Path(rule.log[0]).name.partition("-")[0]
                self.rules[stage] = rule
        self.session.outputs = {folder: self._outputs(job) for folder, job in self.session.graph.jobs.items()}

    def _spell_out_targets(self) -> None:
        settings = self.workflow.dag_settings
        settings.targets = {file for target in settings.targets for file in self._target_files(target)}
        settings.forcerun = {file for target in settings.forcerun for file in self._as_rules_spell(target)}
        settings.until = {file for target in settings.until for file in self._as_rules_spell(target)}

    def _examine(self) -> None:
        session = self.session
        dag = self.workflow.dag
        forced = [job.folder for job in session.graph.jobs.values() if self.rules[job.stage] in dag.forcerules]
        forced += self._owners(dag.forcefiles)
        unusable = session.examine(self.running, forced, wanted=self._owners(dag.targetfiles))
        dag.forcefiles.update(f"{session.rule_prefix}/{name}" for name in unusable)

    def _shield_targets(self) -> None:
        """In a cluster's job, whose twin may have finished while it was queued."""
        names = {rule.name for rule in self.rules.values()}
        for target in self.workflow.dag_settings.target_jobs:
            if target.rulename in names:
                self.session.shield(self.session.job(target.wildcards_dict).folder)

    def start(self, original: Callable[..., None], log: Any) -> None:
        # The graph is cut by now. A job that stayed marked would block another of its rule that comes after it.
        self.workflow.dag.untilrules = set()
        self.workflow.dag.untilfiles = set()
        jobs = [job for job in self.workflow.dag.needrun_jobs() if job.rule in self.rules.values()]
        folders = self._folders(jobs)
        self.session.start(folders)
        pending = {job.jobid: folder for job, folder in zip(jobs, folders, strict=True)}
        self.console.begin(pending, self.launch.is_sequel)
        original(log)

    def _outputs(self, job: Job) -> list[str]:
        model, recipe, *_ = job.folder.split("/")
        wildcards = {
            "model": model,
            "recipe": recipe,
            "label": recipe.rpartition("-")[0],
            "shard": str(job.settings.get("shard")),
            "key": job.folder[-KEY_LENGTH:],
            "model_folder": job.folder.rpartition("/")[0],
        }
        files, _ = self.rules[job.stage].expand_output(wildcards)
        return [os.path.relpath(file, self.session.rule_prefix) for file in files]

    def _target_files(self, target: str) -> list[str]:
        """A stage's name stands for the files of all its jobs."""
        session = self.session
        stages = {rule.name: stage for stage, rule in self.rules.items()}
        if target not in stages:
            return self._as_rules_spell(target)
        jobs = session.graph.of(stages[target])
        if not jobs:
            raise TensorbitError(f"These settings need no {target} job. Choose another target.")
        return [f"{session.rule_prefix}/{name}" for job in jobs for name in session.outputs[job.folder]]

    def _as_rules_spell(self, target: str) -> list[str]:
        """One of our files, however its path is written. Anything else stays as it is."""
        results = self.session.results
        for name in itertools.chain.from_iterable(self.session.outputs.values()):
            if target.rstrip("/") == f"{results.address}/{name}" or Path(target).resolve() == results.root / name:
                return [f"{self.session.rule_prefix}/{name}"]
        return [target]

    def _owners(self, files: set[str]) -> list[str]:
        names = {os.path.relpath(file, self.session.rule_prefix) for file in files}
        return [folder for folder, outputs in self.session.outputs.items() if names.intersection(outputs)]

    def _folders(self, jobs: Any) -> list[str]:
        return [self.session.job(job.wildcards).folder for job in jobs if job.rule in self.rules.values()]
