"""What the Snakefile asks: which jobs there are, what each waits for, and what it needs.

Snakemake sees one empty `<stage>.done` per job, which is made to mirror the job's receipt at the start of
each run. The real files are never declared as outputs, so Snakemake never deletes finished work.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest, read_json, try_lock, write_json
from tensorbit.errors import TensorbitError, explained, say
from tensorbit.pipeline import resources
from tensorbit.pipeline.audit import LOCK, discard, pending_jobs
from tensorbit.pipeline.inputs import Input, local_path
from tensorbit.pipeline.jobs import Job
from tensorbit.pipeline.plan import Plan, make_plan
from tensorbit.progress import tolerate_any_locale
from tensorbit.recipe import TEXT_KEYS, parse_recipes

CLUSTER_THREADS = 8
ERROR = "error.txt"


@contextmanager
def _refusing() -> Iterator[None]:
    """Snakemake would wrap any exception from here in a traceback."""
    try:
        with explained():
            yield
    except TensorbitError as error:
        say(f"error: {error}")
        os._exit(1)


def _as_typed(config: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """`--config` reads `prompt="Q: why"` as a mapping and `007` as a number. Take the text as typed."""
    typed, inside = {}, False
    for argument in arguments:
        key, _, value = argument.partition("=")
        inside = key in ("--config", "-C") if argument.startswith("-") else inside
        if inside and key in TEXT_KEYS:
            typed[key] = value if value or key == "prompt" else None
    return {**config, **typed}


class Session:
    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self.workflow = workflow
        if not workflow.is_main_process:  # a cluster job, which follows the controller's plan
            self.results = Path(os.environ["TENSORBIT_RESULTS"])
            config = read_json(self.results / "plan.json")["config"]
        with _refusing():
            self.config = _as_typed(config, sys.argv) if workflow.is_main_process else config
            self.recipes = parse_recipes(self.config)
        self.recipe = self.recipes[0]
        if workflow.is_main_process:
            self.results = local_path(self.recipe.results)
            os.environ["TENSORBIT_RESULTS"] = str(self.results)
        # Snakemake takes braces in a path for wildcards, so it sees such results through a link.
        braces = set(str(self.results)) & set("{}")
        self.seen = Path(".snakemake", f"results-{digest(str(self.results))[:12]}") if braces else self.results
        with suppress(ValueError):
            self.seen = self.seen.relative_to(Path.cwd())
        self.pending: set[str] = set()

    @cached_property
    def plan(self) -> Plan:
        """Made when Snakemake first asks about a job: only then is it known whether this is a dry run."""
        if not self.workflow.is_main_process:
            saved = read_json(self.results / "plan.json")
            self.cluster, self.pending = True, set(saved["pending"])
            return Plan({job["folder"]: Job(**job) for job in saved["jobs"]}, Input(**saved["model"]))
        self.cluster = self.workflow.non_local_exec
        with _refusing():
            return self._prepare(running=self.workflow.executor_plugin is not None and not self.workflow.dryrun)

    def _prepare(self, running: bool) -> Plan:
        self._lock = try_lock(self.results / LOCK)
        if self._lock is None and running:
            raise TensorbitError(
                f"Another run is using {self.results}. Wait for it, or set `results` to another folder."
            )
        plan = make_plan(self.recipes, self.results)
        if self.seen.resolve() != self.results:
            self.seen.parent.mkdir(exist_ok=True)
            self.seen.symlink_to(self.results)
        if self._lock is None:
            return plan
        forced = self.workflow.dag_settings
        for job in plan.jobs.values():
            (self.results / job.folder / ERROR).unlink(missing_ok=True)
            if running and (forced.forceall or job.stage in forced.forcerun):
                discard(self.results, job.folder)
        self.pending = pending_jobs(self.results, plan.jobs)
        for job in plan.jobs.values():
            marker = self.results / job.folder / f"{job.stage}.done"
            if job.folder in self.pending:
                marker.unlink(missing_ok=True)
            elif not marker.exists():
                marker.touch()
        if running:
            resources.require_space(self.results, plan, self.recipe, self.pending)
            saved = {"jobs": [asdict(job) for job in plan.jobs.values()], "model": asdict(plan.model)}
            write_json(self.results / "plan.json", {**saved, "config": self.config, "pending": sorted(self.pending)})
            atexit.register(self._conclude)  # `onsuccess` is skipped when there is nothing to do
        return plan

    def _conclude(self) -> None:
        failures = [self.results / folder / ERROR for folder in self.plan.jobs]
        for message in dict.fromkeys(path.read_text("utf-8") for path in failures if path.is_file()):
            say(f"\nerror: {message}")
        if pending_jobs(self.results, self.plan.jobs):
            return
        tolerate_any_locale()
        for job in self.plan.of("report"):
            print(f"\nmodel       {self.results / job.needs['model'] / 'model.tbm'}")
            print(f"report      {self.results / job.folder / 'report.html'}")
            print((self.results / job.folder / "summary.txt").read_text("utf-8"))
        for job in self.plan.of("compare"):
            print(f"\ncomparison  {self.results / job.folder / 'comparison.tsv'}")
            print((self.results / job.folder / "summary.txt").read_text("utf-8"))

    def marker(self, stage: str) -> str:
        return f"{self.seen}/{{folder}}/{stage}.done"

    def log(self, stage: str) -> str:
        return f"{self.seen}/{{folder}}/{stage}.log"

    def _markers(self, folders: Any) -> list[str]:
        return [f"{self.seen}/{folder}/{self.plan.jobs[folder].stage}.done" for folder in dict.fromkeys(folders)]

    def targets(self, _wildcards: Any) -> list[str]:
        return self._markers(self.plan.jobs)

    def inputs(self, wildcards: Any) -> list[str]:
        """A finished job does not wait for a pending one, or Snakemake would run it again."""
        job = self.plan.jobs[wildcards.folder]
        wanted = [*job.needs.values(), *job.after]
        return self._markers(f for f in wanted if job.folder in self.pending or f not in self.pending)

    def order(self, wildcards: Any) -> dict[str, Any]:
        """All that the job's process is told."""
        return {"job": asdict(self.plan.jobs[wildcards.folder]), "results": str(self.results), "cluster": self.cluster}

    def threads(self, wildcards: Any) -> int:
        job = self.plan.jobs[wildcards.folder]
        if not (resources.computes(job) or job.stage == "verify"):
            return 1
        if self.recipe.threads or self.cluster:
            return self.recipe.threads or CLUSTER_THREADS
        sharing = len(resources.visible_gpus()) if job.stage == "prune" and self.recipe.device != "cpu" else 1
        return max(1, (self.workflow._cores or 1) // max(1, min(sharing, self.recipe.shards)))

    def requests(self) -> dict[str, Any]:
        """The resources of every rule. A retry asks for more."""

        def mem_mb(wildcards: Any, attempt: int) -> int:
            sizes = resources.Sizes.of(self.plan, self.recipe)
            return int(resources.memory_mb(self.plan.jobs[wildcards.folder], sizes, self.recipe) * 1.5 ** (attempt - 1))

        def runtime(wildcards: Any, threads: int, attempt: int) -> int:
            sizes = resources.Sizes.of(self.plan, self.recipe)
            return resources.minutes(self.plan.jobs[wildcards.folder], sizes, self.recipe, threads) * 2 ** (attempt - 1)

        def gpu(wildcards: Any) -> int:
            return int(resources.computes(self.plan.jobs[wildcards.folder]))

        return {"mem_mb": mem_mb, "runtime": runtime, **({"gpu": gpu} if self.recipe.device == "cuda" else {})}
