"""How the jobs of a run are named for people: what each does, and for which recipe."""

from collections import defaultdict
from collections.abc import Collection

from tensorbit.errors import TensorbitError
from tensorbit.number_formats import SOURCE_BITS
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.graph import PLAN_ROLE, Graph, Job, Outcome
from tensorbit.pipeline.judging import PEER
from tensorbit.pipeline.making import DOWNLOAD, PRUNE, WINDOWS
from tensorbit.pipeline.texts import QUESTIONS
from tensorbit.planning.plan import Plan
from tensorbit.progress import printable
from tensorbit.provenance import Compression
from tensorbit.recipe import SWEPT, Recipe
from tensorbit.storage import Folder


def describe(job: Job, graph: Graph, plan: Plan | None = None, part: str | None = None) -> str:
    """Fill in its stage's label. Without the `plan`, its settings must tell whether it prunes."""
    verb = ""
    if job.stage == PRUNE.name:
        verb = planned_verb(plan) if plan else _expected_verb(Compression.model_validate(job.settings["recipe"]))
    elif job.stage == WINDOWS.name:
        verb = "sample" if "source" in job.needs else "read"
    elif job.stage == DOWNLOAD.name:
        verb = "download" if graph.model.downloads else "find"
    elif job.stage == PEER.name:
        verb = "download" if job.settings.get("repository") else "check"
    return STAGES[job.stage].label.format(
        verb=verb,
        part=part or shard_name(job),
        samples=_samples(job),
        model=_model(job, graph),
        target=job.settings.get("target"),
    )


def _model(job: Job, graph: Graph) -> str:
    about_peer = graph.jobs[job.needs["peer"]] if "peer" in job.needs else job
    if name := about_peer.settings.get("name"):
        return printable(str(name))
    return "the compressed model" if "model" in job.needs else "the original model"


def _samples(job: Job) -> str:
    if job.settings.get("role") == QUESTIONS:
        return "short questions"
    text = job.settings.get("text")
    kind = "images" if isinstance(text, dict) and text["kind"] == "images" else "text"
    return f"{job.settings.get('role')} {kind}"


def shard_count(job: Job) -> int:
    shards = job.settings.get("shards")
    if isinstance(shards, list):
        return len(shards)
    return shards if isinstance(shards, int) else 1


def shard_name(job: Job) -> str:
    """People count from 1, and folders from 0."""
    shard = job.settings.get("shard")
    if not isinstance(shard, int) or shard_count(job) == 1:
        return "the weights"
    return f"shard {shard + 1} of {shard_count(job)}"


def planned_verb(plan: Plan) -> str:
    forms = plan.tensors.values()
    return _verb(prunes=any(form.pattern for form in forms), quantizes=any(form.number_format for form in forms))


def _expected_verb(recipe: Compression) -> str:
    free_bits = bool(recipe.goal and recipe.goal.free_bits)
    quantizes = free_bits or min(recipe.bits, recipe.table_bits) < SOURCE_BITS
    if quantizes and recipe.goal and recipe.goal.free_pattern:
        return "compress"  # only the plan can tell whether pruning pays
    return _verb(prunes=recipe.sparsity != "none", quantizes=quantizes)


def _verb(prunes: bool, quantizes: bool) -> str:
    if prunes and quantizes:
        return "prune and quantize"
    if prunes:
        return "prune"
    return "quantize" if quantizes else "copy"


def finished_plan(results: Folder, job: Job, due: Collection[str]) -> Plan | None:
    """The plan that a job follows, unless it follows none or that is yet to be made."""
    folder = job.needs.get(PLAN_ROLE)
    if folder is None or folder in due:
        return None
    return Plan.read(results.fetch(f"{folder}/plan.json"))


def written_plan(results: Folder, job: Job) -> Plan | None:
    """That of a prune job which is about to start. None if it cannot be read, which is for the job to report."""
    if job.stage != PRUNE.name:
        return None
    name = f"{job.needs[PLAN_ROLE]}/plan.json"
    path = results.root / name
    try:
        return Plan.read(path if path.exists() else results.fetch(name))  # a bucket may not have a new plan yet
    except (OSError, ValueError, TensorbitError):
        return None


def compression_of(graph: Graph, outcome: Outcome) -> Compression:
    return Compression.model_validate(graph.jobs[graph.jobs[outcome.one_shot].needs[PLAN_ROLE]].settings)


def attempt_number(graph: Graph, outcome: Outcome) -> int:
    """It is above 1 where the plan for a KL floor has been corrected."""
    goal = compression_of(graph, outcome).goal
    return len(goal.attempts) + 1 if goal else 1


def sweep_names(recipes: list[Recipe]) -> list[str]:
    """For each recipe, the settings in which the sweep's recipes differ. A single recipe's name is empty."""
    varied = [key for key in SWEPT if len({getattr(recipe, key) for recipe in recipes}) > 1]
    return [" ".join(_as_typed(recipe, key) for key in varied) for recipe in recipes]


def _as_typed(recipe: Recipe, key: str) -> str:
    if key == "max_size":
        return str(recipe.goal)
    value = getattr(recipe, key)
    if isinstance(value, float):
        return f"{key}={value:g}"
    return f"{key}={value or 'none'}"


def recipe_of_jobs(graph: Graph, recipes: list[Recipe]) -> dict[str, str]:
    """By folder, the name of the recipe of each job that serves only one."""
    served = defaultdict(list)
    for outcome, name in zip(graph.outcomes, sweep_names(recipes), strict=True):
        report = graph.jobs[outcome.report]
        for folder in {report.folder, *report.after.values(), *(job.folder for job in graph.ancestors(report))}:
            served[folder].append(name)
    return {folder: names[0] for folder, names in served.items() if len(names) == 1}
