"""Attach a Session to Snakemake's workflow.

Its own handlers do not serve: it has none before the graph is built, skips them when there is nothing
to do, and ignores those of a module. So three of the workflow's methods are wrapped.
"""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorbit.driver.console import Console, PlanAgain
from tensorbit.driver.dry_run import print_dry_run
from tensorbit.errors import TensorbitError, explained, say
from tensorbit.pipeline.builder import KEY_LENGTH
from tensorbit.pipeline.graph import Job
from tensorbit.pipeline.session import Session
from tensorbit.progress import printable
from tensorbit.recipe import TEXT_KEYS, Recipe

OUR_COMMAND = "tensorbit run"  # in sys.argv, where Snakemake runs under it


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
    config = dict(config) if imported else _as_typed(config, sys.argv)
    storage = workflow.storage_settings
    results = config.get("results") or Recipe.results
    if storage.default_storage_provider and "://" not in str(results):
        config["results"] = f"{storage.default_storage_prefix}/{results}"
    with _refusing():
        session = Session(config, workflow)
        session.results.connect()
    quiet = not (imported or workflow.output_settings.verbose)
    _Hooks(session, workflow, Console(session, quiet))
    return session


def download_key(session: Session) -> str:
    """Linting needs no model, and so no network."""
    with _refusing():
        return "key" if "--lint" in sys.argv else session.download_key


class _Hooks:
    def __init__(self, session: Session, workflow: Any, console: Console) -> None:
        self.session = session
        self.workflow = workflow
        self.console = console
        self.scope = workflow.globals  # of our Snakefile, even if another imports it
        self.running = False
        self.rules: dict[str, Any] = {}  # ours, by stage
        workflow.execute = partial(self.execute, workflow.execute)
        workflow._prepare_dag = partial(self.prepare, workflow._prepare_dag)

    def execute(self, original: Callable[..., Any], **options: Any) -> Any:
        self.running = self.workflow.is_main_process and not options["executor_plugin"].common_settings.dryrun_exec
        if not self.running:
            is_brief = self.workflow.is_main_process and self.console.quiet
            return self._dry_run(partial(original, **options)) if is_brief else original(**options)
        self.workflow._onstart = partial(self.start, self.workflow._onstart)
        try:
            with _refusing(), self.console.reporting():
                try:
                    return original(**options)
                finally:
                    self._finish()
        except PlanAgain:
            if sys.argv[0] == OUR_COMMAND:
                raise
            os.execv(sys.executable, sys.orig_argv)  # plain Snakemake builds one graph in a process
        finally:
            if self.session.lock:
                self.session.lock.release()

    def _dry_run(self, execute: Callable[[], object]) -> None:
        with self.console.hiding():
            execute()
        with _refusing():
            print_dry_run(self.session, self._folders(self.workflow.dag.needrun_jobs(exclude_finished=False)))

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
        self.console.begin({job.jobid: folder for job, folder in zip(jobs, folders, strict=True)})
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
