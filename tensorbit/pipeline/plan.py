"""Turn recipes into jobs. Recipes that agree on a stage's settings share its job."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbit.artifacts import digest
from tensorbit.pipeline.inputs import Input, Inputs, local_path
from tensorbit.pipeline.jobs import Job
from tensorbit.recipe import SELF, Recipe

# Raise a stage's number when its files would change: that reruns it, and all that depends on it.
VERSIONS = dict.fromkeys(
    (
        *("check", "download", "windows", "calibrate", "gradients", "rank", "prune", "verify", "merge"),
        *("smoke", "baseline", "evaluate", "report", "compare"),
    ),
    1,
)


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]  # by folder, each after those that it needs
    model: Input

    def of(self, stage: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == stage]


def make_plan(recipes: list[Recipe], results: Path, starts: list[int] | None = None) -> Plan:
    """`starts` gives the first block of each shard, in place of an even split."""
    planner = _Planner(recipes[0], results)
    for recipe in recipes:
        planner.check(recipe)
    planner.prepare()
    reports = {f"report {index}": planner.run(recipe, starts) for index, recipe in enumerate(recipes)}
    if len(reports) > 1:
        planner.add("compare", {}, reports)
    return Plan(planner.jobs, planner.model)


class _Planner:
    def __init__(self, recipe: Recipe, results: Path) -> None:
        self.recipe, inputs = recipe, Inputs(results)
        self.jobs: dict[str, Job] = {}
        self.checks: list[str] = []
        self.model = inputs.model(recipe.model, recipe.revision)
        self.texts: dict[str, tuple[Input, dict[str, Any]]] = {}
        self._find_texts(inputs)
        inputs.save()
        name = re.sub(r"[^\w.-]+", "_", self.model.identity["name"].rpartition("/")[2], flags=re.ASCII)
        self.root = f"{name.strip('.')[:60] or 'model'}-{digest(self.model.identity)[:12]}"
        self.place = {"model": next(iter(self.model.paths), None), "device": recipe.device, "stamps": inputs.stamps}
        self.place["files"] = f"{self.root}/files"

    def _find_texts(self, inputs: Inputs) -> None:
        recipe, evaluation = self.recipe, self.recipe.evaluation
        if evaluation == SELF != recipe.calibration and local_path(recipe.calibration).is_dir():
            evaluation = recipe.calibration  # a vision model samples nothing, so hold some images out
        avoid = 0
        if recipe.approach.calibrated or recipe.keep_dense:
            self._add_text(inputs, "calibration", recipe.calibration, recipe.calibration_samples, 0)
            ours, theirs = (inputs.text("evaluation", name, 1).identity for name in (recipe.calibration, evaluation))
            avoid = recipe.calibration_samples if ours.get("etag") == theirs.get("etag", "") else 0
        self._add_text(inputs, "evaluation", evaluation, recipe.evaluation_samples, avoid)

    def _add_text(self, inputs: Inputs, role: str, name: str, count: int, avoid: int) -> None:
        text = inputs.text(role, name, count, avoid)
        own = {"seed": self.recipe.seed} if text.identity["kind"] == SELF else {"column": self.recipe.text_column}
        shape = {"count": count, "length": self.recipe.sequence_length, "avoid": avoid}
        self.texts[role] = text, {"role": role, "text": text.identity, **shape, **own}

    def add(
        self,
        stage: str,
        settings: dict[str, Any],
        needs: dict[str, str],
        parent: str | None = None,
        after: tuple[str, ...] = (),
        **place: Any,
    ) -> str:
        key = digest([VERSIONS[stage], settings, needs])[:12]
        folder = f"{parent or self.root}/{stage}{'-' + str(settings['shard']) if 'shard' in settings else ''}-{key}"
        self.jobs.setdefault(folder, Job(stage, folder, settings, needs, after, {**self.place, **place}))
        return folder

    def check(self, recipe: Recipe) -> None:
        settings = {key: recipe.pruning()[key] for key in ("sparsity", "ignore")}
        settings |= {"source": self.model.identity, "device": recipe.device}
        self.checks.append(self.add("check", {**settings, "texts": [text for _, text in self.texts.values()]}, {}))

    def prepare(self) -> None:
        """A user's text is read before the download, so a bad file is refused early."""
        self.windows = {
            role: self.add("windows", settings, {}, after=tuple(self.checks), paths=text.paths)
            for role, (text, settings) in self.texts.items()
            if text.identity["kind"] != SELF
        }
        self.early = (*self.checks, *self.windows.values())
        self.source = {"source": self.add("download", {"source": self.model.identity}, {}, after=self.early)}
        for role, (_, settings) in self.texts.items():
            if role not in self.windows:
                self.windows[role] = self.add("windows", settings, self.source, after=self.early)

    def run(self, recipe: Recipe, starts: list[int] | None) -> str:
        """One recipe's own jobs. Returns its report's folder."""
        shards, needs = starts or recipe.shards, dict(self.source)
        described = recipe.pruning()
        if "calibration" in self.windows:
            needs["windows"] = self.windows["calibration"]
            described["calibration"] = {
                k: v for k, v in self.texts["calibration"][1].items() if k not in ("role", "avoid")
            }
            needs |= self._measurements(recipe, shards, dict(needs))
        if recipe.approach.calibrated:
            described["shards"] = shards
        key = digest([described, shards, needs, VERSIONS["prune"], VERSIONS["merge"]])[:12]
        home = f"{self.root}/{str(recipe.sparsity).replace(':', 'of')}-{recipe.approach.name.lower()}-{key}"
        parts = dict(self.source)
        for shard in range(len(starts) if starts else recipe.shards):
            settings = {"recipe": described, "shards": shards, "shard": shard}
            parts[f"shard {shard}"] = pruned = self.add("prune", settings, needs, home, self.early)
            parts[f"verified {shard}"] = self.add("verify", settings, {**self.source, "shard": pruned}, home)
        self.jobs[home] = Job("merge", home, {}, parts, (), self.place)
        held_out = {"windows": self.windows["evaluation"]}
        baseline = self.add("baseline", {}, {**self.source, **held_out}, after=self.early)
        prompt = {"prompt": recipe.prompt, "max_tokens": recipe.max_tokens, "device": recipe.device}
        images = held_out if self.texts["evaluation"][0].identity["kind"] == "images" else {}
        measured = {
            "model": home,
            "smoke": self.add("smoke", prompt, {"model": home, **images}, home, self.early),
            "evaluate": self.add("evaluate", {}, {"model": home, "baseline": baseline, **held_out}, home),
        }
        return self.add("report", {}, {**measured, **self.windows}, home, timed=self._ancestors(measured))

    def _measurements(self, recipe: Recipe, shards: int | list[int], data: dict[str, str]) -> dict[str, str]:
        found = {}
        if recipe.approach.calibrated:
            found["states"] = self.add("calibrate", {"shards": shards}, data, after=self.early)
        if recipe.approach.gradients or recipe.keep_dense:
            found["gradients"] = self.add("gradients", {"seed": recipe.seed}, data, after=self.early)
        if recipe.keep_dense:
            settings = {"sparsity": str(recipe.sparsity), "method": recipe.method, "damping": recipe.damping}
            found["ranking"] = self.add("rank", settings, {**data, "gradients": found["gradients"]})
        return found

    def _ancestors(self, needs: dict[str, str]) -> list[str]:
        wanted = set(needs.values())
        for job in reversed(self.jobs.values()):
            if job.folder in wanted:
                wanted |= set(job.needs.values())
        return [folder for folder in self.jobs if folder in wanted]
