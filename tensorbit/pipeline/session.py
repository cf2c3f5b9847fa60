"""One run of the Snakefile: audit the results before the graph is built, and shield finished work from deletion."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from tensorbit.artifacts import link, read_json, try_lock, write_json
from tensorbit.errors import TensorbitError, say
from tensorbit.pipeline import integrity, resources
from tensorbit.pipeline.inputs import Input, Inputs
from tensorbit.pipeline.keys import Job, Plan, make_plan
from tensorbit.recipe import parse_recipes
from tensorbit.storage import WORK, Bucket, open_results, without_braces

PLAN = f"{WORK}/plan.json"
CLUTTER = (".snakemake_timestamp", ".lock", ".log", ".done", ".partial", "/error.txt")  # most from results folder 1


class Session:
    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self.workflow, self.audit = workflow, integrity.Audit()
        self.lock: BaseFileLock | None = None
        self.forced: list[str] = []
        self.started: list[str] = []
        self.finished: set[str] = set()
        self.wanted: set[str] = set()  # all jobs of Snakemake's graph
        self.outputs: dict[str, list[str]] = {}  # of each job, by the rules' declarations
        if not workflow.is_main_process:  # a cluster job, which follows the controller's plan
            saved = read_json(Path(os.environ["TENSORBIT_PLAN"]))
            config, self.audit, self.forced = saved["config"], integrity.Audit(**saved["audit"]), saved["forced"]
            self.plan = Plan({job["folder"]: Job(**job) for job in saved["jobs"]}, Input(**saved["model"]))
            self.stamps, self.cluster = saved["stamps"], True
        self.config, self.recipes = config, parse_recipes(config)
        self.recipe, self.copies = self.recipes[0], workflow.storage_settings.local_storage_prefix / "results"
        self.results = open_results(self.recipe.results, self.copies)
        self.seen = Path(without_braces(str(self.results.root)))
        if self.seen.is_relative_to(Path.cwd()):
            self.seen = self.seen.relative_to(Path.cwd())

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.results.root)

    @cached_property
    def stamps(self) -> dict[str, list[int]]:
        return self.inputs.stamps

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.recipes, self.inputs)

    @cached_property
    def cluster(self) -> bool:
        return bool(self.workflow.non_local_exec)

    @cached_property
    def sizes(self) -> resources.Sizes:
        return resources.Sizes.of(self.plan, self.recipe)

    @property
    def download_key(self) -> str:
        return self.plan.of("download")[0].folder.rpartition("-")[2]

    def job(self, wildcards: Any) -> Job:
        key = wildcards.get("key") or self.download_key
        for folder, job in self.plan.jobs.items():
            if folder.endswith(key):
                return job
        raise TensorbitError(f"No job of these settings has the key {key}. `--summary` lists their files.")

    def examine(self, running: bool, forced: Iterable[str], wanted: Iterable[str]) -> list[str]:
        """Audit the results. Returns the outputs that are there, and must be made again all the same."""
        if running:
            if (lock := try_lock(self.results.root / ".lock")) is None:
                raise TensorbitError(f"Another run is using {self.results.address}. Wait, or set `results` to another.")
            self.lock = lock
            self.inputs.save()
        self.forced = list(forced)
        self.audit = integrity.audit(self.results, self.plan, self.forced, list(wanted))
        unusable = []
        for folder in self.audit.faults.keys() & self.audit.due:
            present = [
                output for output in self.outputs[folder] if self.results.names(output) or self._is_folder(output)
            ]
            if present == self.outputs[folder] or (present and "damaged" in self.audit.faults[folder]):
                say(f"{self.audit.faults[folder]}, so {self.plan.jobs[folder].stage} is due again.")
                unusable.append(present[0])
        return unusable

    def _is_folder(self, output: str) -> bool:
        return not isinstance(self.results, Bucket) and (self.results.root / output).is_dir()

    def start(self, folders: list[str]) -> None:
        """Before Snakemake runs these jobs, and so deletes their outputs."""
        self.started = folders
        for folder in folders:
            integrity.error_file(self.results, folder).unlink(missing_ok=True)
            if folder in self.forced:
                integrity.drop_work(self.results, self.outputs[folder])
            self.shield(folder)
        resources.require_space(self.results.root, self.plan, self.recipe, folders)
        saved = {"jobs": list(map(asdict, self.plan.jobs.values())), "model": asdict(self.plan.model)}
        saved |= {"config": self.config, "audit": asdict(self.audit), "forced": self.forced, "stamps": self.stamps}
        write_json(self.results.root / PLAN, saved)
        self.results.store(PLAN)  # the plugin would delete a bucket that it had emptied
        os.environ["TENSORBIT_PLAN"] = str(self.results.root / PLAN)

    def shield(self, folder: str) -> None:
        """Give a job's files a second name in the work folder, where the job finds whatever still holds."""
        for output in self.outputs[folder] if folder not in self.forced else ():
            for name in self.results.names(output):
                if not (name.endswith(CLUTTER) or (self.results.root / WORK / name).exists()):
                    link(self.results.fetch(name), self.results.root / WORK / name)

    def finish(self, made: Iterable[str]) -> None:
        """Drop the second names of all that is finished."""
        self.results.refresh()
        self.finished = {*made, *(self.plan.jobs.keys() - self.audit.due - set(self.started))}
        for folder in self.finished:
            receipt = integrity.read_receipt(self.results, folder)
            if receipt and all(map(self.results.stamp, receipt["files"])):
                integrity.drop_work(self.results, self.outputs[folder])
                integrity.restamp(self.results, folder, receipt)
