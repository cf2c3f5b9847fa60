"""Name each job's folder by a digest of all that shapes its files. Recipes that agree on that share the job."""

import re
from dataclasses import dataclass, field
from typing import Any

from tensorbit.artifacts import digest
from tensorbit.compress.distill.schedule import samples_needed
from tensorbit.data.probes import load_probes
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline.inputs import Input, Inputs
from tensorbit.recipe import SELF, Recipe

# Raise a stage's number, from 1, when its files would change: that reruns it, and all that depends on it.
VERSIONS = {"check": 3, "smoke": 3}
SETTING = {"distillation": "distill_text"}  # where it differs from the role
CHATS = 1  # likewise, for the chats that a model with a template samples


@dataclass(frozen=True)
class Job:
    stage: str
    folder: str  # under the results
    settings: dict[str, Any]  # with `needs`, all that shapes its files
    needs: dict[str, str] = field(default_factory=dict)  # other jobs' folders, by role
    after: dict[str, str] = field(default_factory=dict)  # likewise, but remaking these changes nothing here
    own: dict[str, str] = field(default_factory=dict)  # the sha256 of each of the user's texts or images

    @property
    def version(self) -> int:
        return VERSIONS.get(self.stage, 1)


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]  # by folder, each after those that it reads
    model: Input

    def of(self, stage: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == stage]

    def models(self) -> list[Job]:
        """The job that makes each recipe's model.tbm."""
        return self.of("distill") or self.of("merge")

    def ancestors(self, job: Job) -> list[Job]:
        wanted = set(job.needs.values())
        for other in reversed(self.jobs.values()):
            if other.folder in wanted:
                wanted |= set(other.needs.values())
        return [other for other in self.jobs.values() if other.folder in wanted]


def make_plan(recipes: list[Recipe], inputs: Inputs, starts: list[int] | None = None) -> Plan:
    """`starts` gives the first block of each shard, in place of an even split."""
    planner = _Planner(recipes, inputs)
    reports = {f"report {index}": planner.run(recipe, starts) for index, recipe in enumerate(recipes)}
    if len(reports) > 1:
        planner.add("compare", {}, reports)
    return Plan(planner.jobs, planner.model)


class _Planner:
    def __init__(self, recipes: list[Recipe], inputs: Inputs) -> None:
        self.jobs: dict[str, Job] = {}
        self.early: dict[str, str] = {}  # what can refuse bad input, before the download and any other work
        self.probes = load_probes(recipes[0].probes)
        self.model = inputs.model(recipes[0].model, recipes[0].revision)
        name = re.sub(r"[^\w.-]+", "_", self.model.identity["name"].rpartition("/")[2], flags=re.ASCII)
        self.root = f"{name.strip('.')[:60] or 'model'}-{digest(self.model.identity)[:12]}"
        self.texts = _texts(recipes, inputs, self.model)
        source = {"source": self.model.identity}
        common = {**source, "device": recipes[0].device, "texts": [settings for _, settings in self.texts.values()]}
        checked = [{key: recipe.pruning()[key] for key in ("sparsity", "ignore")} | common for recipe in recipes]
        self.early = {f"check {index}": self.add("check", settings) for index, settings in enumerate(checked)}
        self.windows = {role: self._read(*text) for role, text in self.texts.items() if text[1]["text"]["kind"] != SELF}
        self.early |= {f"read {role}": folder for role, folder in self.windows.items()}
        self.source = {"source": self.add("download", source)}
        for role, (_, settings) in self.texts.items():
            self.windows[role] = self.windows.get(role) or self.add("windows", settings, self.source)

    def add(
        self, stage: str, settings: dict[str, Any], needs: dict[str, str] | None = None, home: str = "", **rest: Any
    ) -> str:
        key = digest([VERSIONS.get(stage, 1), settings, needs or {}])[:12]
        folder = f"{home or self.root}/{stage}{'-' + str(settings['shard']) if 'shard' in settings else ''}-{key}"
        self.jobs.setdefault(folder, Job(stage, folder, settings, needs or {}, **{"after": dict(self.early), **rest}))
        return folder

    def _read(self, text: Input, settings: dict[str, Any]) -> str:
        fetched = {"text": self.add("dataset", {"text": text.identity}, home="texts")} if not text.files else {}
        return self.add("windows", settings, after=self.early | fetched, own=text.files)

    def run(self, recipe: Recipe, starts: list[int] | None) -> str:
        """One recipe's own jobs. Returns its report's folder."""
        shards, needs, described = starts or recipe.shards, dict(self.source), recipe.pruning()
        if "calibration" in self.windows:
            needs["windows"], text = self.windows["calibration"], self.texts["calibration"][1]
            described["calibration"] = {key: value for key, value in text.items() if key not in ("role", "avoid")}
            needs |= self._measurements(recipe, shards, dict(needs))
        if recipe.approach.calibrated:
            described["shards"] = shards
        # Merge's version is in its receipt and not in this key, or raising it would move the shards too.
        key = digest([described, shards, needs, VERSIONS.get("prune", 1), 1])[:12]
        home = f"{self.root}/{recipe.label}-{key}"
        parts = dict(self.source)
        for shard in range(len(starts) if starts else recipe.shards):
            settings = {"recipe": described, "shards": shards, "shard": shard}
            parts[f"shard {shard}"] = pruned = self.add("prune", settings, needs, home)
            parts[f"verified {shard}"] = self.add("verify", settings, {**self.source, "shard": pruned}, home)
        self.jobs[home] = Job("merge", home, {}, parts)
        made = self._distilled(recipe, home) if recipe.distill_tokens else {"model": home}
        held_out = {"windows": self.windows["evaluation"]}
        baseline = self.add("baseline", {}, {**self.source, **held_out})
        prompt = {"prompt": recipe.prompt, "max_tokens": recipe.max_tokens, "device": recipe.device}
        samples = {} if self.model.task == LANGUAGE else held_out
        measured = {
            **made,
            **({"start": home} if made["model"] != home else {}),
            "smoke": self.add("smoke", prompt, {**made, **samples}, home),
            "evaluate": self.add("evaluate", {}, {**made, "baseline": baseline, **held_out, **self.source}, home),
        }
        if self.probes and not samples:
            measured["dense answers"] = self.add("answer", {"probes": digest(self.probes)}, self.source)
            measured["answers"] = self.add("answer", {"probes": digest(self.probes)}, made)
        gates = {"max_kl": recipe.max_kl, "min_kept": recipe.min_kept}
        return self.add("report", gates, {**measured, **self.windows}, home)

    def _distilled(self, recipe: Recipe, home: str) -> dict[str, str]:
        needs = {**self.source, "start": home, "windows": self.windows["distillation"]}
        ours, theirs = (self.texts[role][0].identity for role in ("distillation", "evaluation"))
        if ours.get("etag") == theirs.get("etag", "") or ours["kind"] == "images":
            needs["held out"] = self.windows["evaluation"]
        settings = {key: getattr(recipe, f"distill_{key}") for key in ("tokens", "rate", "devices")}
        model = self.add("distill", {"settings": {**settings, "seed": recipe.seed}}, needs, home)
        return {"model": model, "verified": self.add("verify_distilled", {}, {"model": model, "start": home}, home)}

    def _measurements(self, recipe: Recipe, shards: int | list[int], data: dict[str, str]) -> dict[str, str]:
        found = {}
        if recipe.approach.calibrated:
            found["states"] = self.add("calibrate", {"shards": shards}, data)
        if recipe.approach.gradients or recipe.spared:
            found["gradients"] = self.add("gradients", {"seed": recipe.seed}, data)
        if recipe.spared:
            settings = {"sparsity": str(recipe.sparsity), "method": recipe.method, "damping": recipe.damping}
            found["ranking"] = self.add("rank", settings, {**data, "gradients": found["gradients"]})
        return found


def _texts(recipes: list[Recipe], inputs: Inputs, model: Input) -> dict[str, tuple[Input, dict[str, Any]]]:
    """By role: where a text is, and the settings of its windows."""

    def described(role: str, name: str, count: int, avoid: int) -> tuple[Input, dict[str, Any]]:
        text = inputs.text(SETTING.get(role, role), name, count, avoid)
        if text.identity["kind"] == SELF and model.chat:
            text = Input({**text.identity, "chats": CHATS})
        own = {"seed": recipe.seed} if text.identity["kind"] == SELF else {"column": recipe.text_column}
        shape = {"count": count, "length": recipe.sequence_length, "avoid": avoid}
        own |= {"version": 2} if avoid and text.identity["kind"] == "text" else {}  # the first could overlap
        return text, {"role": role, "text": text.identity, **shape, **own}

    recipe, evaluation, found, avoid = recipes[0], recipes[0].evaluation, {}, 0
    calibrating, evaluating = (recipe.samples(role, model.task) for role in ("calibration", "evaluation"))
    if evaluation == SELF and model.task != LANGUAGE:
        evaluation = recipe.calibration  # the model samples nothing, so hold some samples out
    if any(one.approach.calibrated or one.spared for one in recipes):
        found["calibration"] = described("calibration", recipe.calibration, calibrating, 0)
        ours, theirs = (inputs.text("evaluation", name, 1).identity for name in (recipe.calibration, evaluation))
        avoid = calibrating if ours.get("etag") == theirs.get("etag", "") else 0
    if recipe.distill_tokens:
        count = samples_needed(recipe.distill_tokens, recipe.sequence_length, model.task)
        found["distillation"] = described("distillation", recipe.distill_text or recipe.calibration, count, 0)
    return found | {"evaluation": described("evaluation", evaluation, evaluating, avoid)}
