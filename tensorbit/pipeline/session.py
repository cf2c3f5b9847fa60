"""One run of the Snakefile: audit the results before Snakemake plans, and shield finished work from deletion."""

import os
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock

from tensorbit.artifacts import link, try_lock
from tensorbit.errors import TensorbitError, say
from tensorbit.pipeline import events, integrity, resources, user_files
from tensorbit.pipeline.attempts import current_attempt
from tensorbit.pipeline.builder import KEY_LENGTH
from tensorbit.pipeline.costs import Workload
from tensorbit.pipeline.definitions import build_graph
from tensorbit.pipeline.graph import Graph, Job, Outcome
from tensorbit.pipeline.inputs import Inputs
from tensorbit.pipeline.making import DOWNLOAD, export_folder
from tensorbit.pipeline.request import JobRequest, RuleRequest
from tensorbit.pipeline.steps import attempt_number
from tensorbit.recipe import parse_recipes
from tensorbit.records import Record
from tensorbit.storage import WORK, Bucket, for_rules, open_results

SAVED_RUN = f"{WORK}/run.json"
SAVED_RUN_VARIABLE = "TENSORBIT_RUN"


class SavedRun(Record):
    """What the controller has decided. A job on a cluster parses the Snakefile again, and follows this."""

    config: dict[str, Any]
    graph: Graph
    audit: integrity.Audit
    forced: list[str]
    stamps: dict[str, list[int]]


class Correction(NamedTuple):
    """An attempt at a KL floor that gives way to another: a new one, or an earlier one that was better."""

    outcome: Outcome
    attempt: int
    next_attempt: int


class Session:
    """Jobs are named by their folders."""

    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self.workflow = workflow
        self.config = config
        self.audit = integrity.Audit()
        self.lock: BaseFileLock | None = None
        self.forced: list[str] = []
        self.started: list[str] = []
        self.finished: set[str] = set()
        self.wanted: set[str] = set()  # all jobs of Snakemake's graph
        self.outputs: dict[str, list[str]] = {}  # of each job, as its rule declares them
        if not workflow.is_main_process:
            self._follow(SavedRun.read(Path(os.environ[SAVED_RUN_VARIABLE])))
        self.recipes = parse_recipes(self.config)
        self.recipe = self.recipes[0]  # for the settings that a sweep does not vary
        self.results = open_results(self.recipe.results, workflow.storage_settings.local_storage_prefix / "results")
        self.rule_prefix = Path(for_rules(str(self.results.root)))
        if self.rule_prefix.is_relative_to(Path.cwd()):
            self.rule_prefix = self.rule_prefix.relative_to(Path.cwd())

    def _follow(self, controller: SavedRun) -> None:
        self.config = controller.config
        self.graph = controller.graph
        self.audit = controller.audit
        self.forced = controller.forced
        self.stamps = controller.stamps
        self.cluster = True

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.results.root)

    @cached_property
    def stamps(self) -> dict[str, list[int]]:
        return self.inputs.stamps

    @cached_property
    def graph(self) -> Graph:
        return self._graph_now()

    def _graph_now(self) -> Graph:
        return build_graph(self.recipes, self.inputs, current_attempt=partial(current_attempt, self.results))

    def superseded(self) -> list[Correction]:
        """After a run: the outcomes whose measured KL divergence calls for another plan."""
        if not any(recipe.goal and recipe.goal.max_kl for recipe in self.recipes):
            return []
        graph = self._graph_now()
        return [
            Correction(before, attempt_number(self.graph, before), attempt_number(graph, now))
            for before, now in zip(self.graph.outcomes, graph.outcomes, strict=True)
            if before != now
        ]

    @property
    def kept_count(self) -> int:
        """How many jobs were finished before this run."""
        return len(self.graph.jobs.keys() - self.audit.due)

    @cached_property
    def cluster(self) -> bool:
        return bool(self.workflow.non_local_exec)

    @cached_property
    def workload(self) -> Workload:
        return Workload.of(self.graph, self.recipe)

    @property
    def download_key(self) -> str:
        return self.graph.of(DOWNLOAD.name)[0].folder[-KEY_LENGTH:]

    def job(self, wildcards: Any) -> Job:
        """The job that a rule's wildcards name."""
        if model_folder := wildcards.get("model_folder"):
            return self._export_job(model_folder)
        key = wildcards.get("key") or self.download_key
        for folder, job in self.graph.jobs.items():
            if folder.endswith(key):
                return job
        raise TensorbitError(f"No job of these settings has the key {key}. `--summary` lists their files.")

    def _export_job(self, model_folder: str) -> Job:
        if job := self.graph.jobs.get(export_folder(model_folder)):
            return job
        raise TensorbitError(f"These settings export nothing from {model_folder}. `--summary` lists their files.")

    def request(self, job: Job) -> RuleRequest:
        claims_gpus = self.recipe.device != "cpu" and not self.cluster  # a cluster hands them out itself
        return RuleRequest(
            request=JobRequest.of(job, self.graph, self.recipe, self.stamps, self.cluster),
            results=self.results.address,
            copies=str(self.results.copies),
            rule_prefix=str(self.rule_prefix),
            gpus=resources.cost(job, self.workload).devices if claims_gpus else 0,
        )

    def examine(self, running: bool, forced: Iterable[str], wanted: Iterable[str]) -> list[str]:
        """Audit the results. Returns the outputs that are there, and must be made again all the same."""
        if running:
            self.lock = try_lock(self.results.root / ".lock")
            if self.lock is None:
                raise TensorbitError(f"Another run is using {self.results.address}. Wait, or set `results` to another.")
            self.inputs.save()
        self.forced = list(forced)
        self.audit = integrity.audit(self.results, self.graph, self.forced, list(wanted))
        for name in self.audit.edited:
            say(f"{name} was edited. Delete it to have it written again.")
        unusable = []
        for folder in self.audit.faults.keys() & self.audit.due:
            present = [output for output in self.outputs[folder] if self._exists(output)]
            looks_finished = present == self.outputs[folder]
            if looks_finished or (present and folder in self.audit.damaged):
                say(f"{self.audit.faults[folder]}, so {self.graph.jobs[folder].stage} is due again.")
                unusable.append(present[0])
        return unusable

    def _exists(self, output: str) -> bool:
        if self.results.names(output):
            return True
        return not isinstance(self.results, Bucket) and (self.results.root / output).is_dir()

    def start(self, folders: list[str]) -> None:
        """Call before Snakemake runs these jobs, and so deletes their outputs."""
        self.started = folders
        for folder in folders:
            events.forget(self.results, folder)
            user_files.move_aside(self.results, folder, self.outputs[folder])
            if folder in self.forced:
                integrity.drop_work(self.results, self.outputs[folder])
            self.shield(folder)
        resources.require_space(self.results.root, self.workload, folders)
        saved = SavedRun(config=self.config, graph=self.graph, audit=self.audit, forced=self.forced, stamps=self.stamps)
        saved.write(self.results.root / SAVED_RUN)
        self.results.store(SAVED_RUN)  # the plugin would delete a bucket that it had emptied
        os.environ[SAVED_RUN_VARIABLE] = str(self.results.root / SAVED_RUN)

    def shield(self, folder: str) -> None:
        """Give a job's files a second name in the work folder, where the job finds whatever still holds."""
        if folder in self.forced:
            return
        for output in self.outputs[folder]:
            for name in self.results.names(output):
                second_name = self.results.root / WORK / name
                if not name.endswith(integrity.CLUTTER) and not second_name.exists():
                    link(self.results.fetch(name), second_name)

    def finish(self, made: Iterable[str]) -> None:
        """Drop the second names of all that is finished."""
        self.results.refresh()
        untouched = self.graph.jobs.keys() - self.audit.due - set(self.started)
        self.finished = {*made, *untouched}
        for folder in self.finished:
            receipt = integrity.read_receipt(self.results, folder)
            if receipt and all(map(self.results.stamp, receipt.files)):
                integrity.drop_work(self.results, self.outputs[folder])
                integrity.restamp(self.results, folder, receipt)
