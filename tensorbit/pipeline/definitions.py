"""Every stage: its settings, its record, and a function that adds its job to the graph.

Such a function first calls those of the jobs that it needs, so `build_graph` only has to ask for the reports.
Settings and the roles in `needs` are in the digests that name users' folders, so they keep their spelling.
"""

from collections.abc import Callable
from functools import cache

from tensorbit.artifacts import digest
from tensorbit.data.probes import load_probes
from tensorbit.errors import TensorbitError
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline import costs
from tensorbit.pipeline.builder import Builder, Freed, Stage, key_of
from tensorbit.pipeline.graph import PLAN_ROLE, Graph, Job, Outcome
from tensorbit.pipeline.inputs import Inputs
from tensorbit.pipeline.peers import choose_base, choose_peers
from tensorbit.pipeline.texts import CALIBRATION, DISTILLATION, EVALUATION, QUESTIONS, TextRequest, choose_texts
from tensorbit.provenance import Compression, DistillSettings, ModelIdentity, PeerIdentity, TextIdentity, WindowSettings
from tensorbit.recipe import SELF, Recipe
from tensorbit.records import Record
from tensorbit.targets import TARGETS, TENSORBIT

READ_EARLY = "read"  # starts the roles of the text files that are read before the download
ROUNDING_VERSION = 2  # raise it when the same settings would round otherwise. The model then gets a new folder.


class NoSettings(Record):
    pass


class CheckSettings(Record):
    source: ModelIdentity
    sparsity: str
    ignore: list[str]
    texts: list[TextRequest]
    device: str
    size_goal: Compression | None = None
    target: str = TENSORBIT.name
    keep_whole: list[str] = []
    peers: list[PeerIdentity] = []
    has_base: bool = False


CHECK = Stage("check", "check", "check the model and the settings", CheckSettings, costs.light, version=7)


def check(build: Builder, recipe: Recipe) -> str:
    compression = recipe.compression()
    settings = CheckSettings(
        source=build.model.identity,
        sparsity=compression.sparsity,
        ignore=compression.ignore,
        texts=[text.request for text in build.texts.values()],
        device=recipe.device,
    )
    if recipe.keep_whole:
        settings = settings.replace(keep_whole=compression.keep_whole)
    if recipe.max_size:
        settings = settings.replace(size_goal=compression)
    if TARGETS[recipe.target].is_export:
        settings = settings.replace(target=recipe.target)
    if build.base:
        settings = settings.replace(has_base=True)
    if build.peers:
        settings = settings.replace(peers=[peer.identity for peer in build.peers])
    given = [peer.user_files for peer in build.peers if not peer.identity.quantizer]
    return build.add(CHECK, settings, user_files={path: sha256 for files in given for path, sha256 in files.items()})


@cache
def checks(build: Builder) -> dict[str, str]:
    """Of the whole sweep. Other jobs come after them, so that bad input is refused before any work."""
    return {f"check {index}": check(build, recipe) for index, recipe in enumerate(build.sweep)}


class DatasetSettings(Record):
    text: TextIdentity


DATASET = Stage("dataset", "download", "download the data set", DatasetSettings, costs.light)


def dataset(build: Builder, text: TextIdentity) -> str:
    return build.add(DATASET, DatasetSettings(text=text), after=checks(build), parent="texts")


class DownloadSettings(Record):
    source: ModelIdentity


DOWNLOAD = Stage("download", "download", "{verb} the weights", DownloadSettings, costs.download, freed=Freed.ON_REQUEST)


@cache
def download(build: Builder) -> str:
    """A text file can be refused too, so it is read first."""
    after = dict(checks(build))
    for role, text in build.texts.items():
        if text.request.text.kind != SELF:
            after[f"{READ_EARLY} {role}"] = windows(build, role)
    return build.add(DOWNLOAD, DownloadSettings(source=build.model.identity), after=after)


WINDOWS = Stage("windows", "windows", "{verb} the {samples}", TextRequest, costs.windows)


def windows(build: Builder, role: str) -> str:
    request, user_files = build.texts[role]
    after = dict(checks(build))
    if request.text.kind == SELF:
        return build.add(WINDOWS, request, {"source": download(build)}, after=after)
    if not user_files:
        after["text"] = dataset(build, request.text)
    return build.add(WINDOWS, request, after=after, user_files=user_files)


def source_and_text(build: Builder, role: str) -> dict[str, str]:
    """The needs of a job that takes a text through the dense model."""
    return {"source": download(build), "windows": windows(build, role)}


def questions(build: Builder) -> dict[str, str]:
    """The windows that follow the calibration's where layers are pruned, as an entry of a job's needs."""
    is_wanted = QUESTIONS in build.texts and build.recipe.prunes_with_data
    return {QUESTIONS: windows(build, QUESTIONS)} if is_wanted else {}


class CalibrateSettings(Record):
    shards: int | list[int]


CALIBRATE = Stage(
    "calibrate", "calibrate", "find each shard's input", CalibrateSettings, costs.calibrate, freed=Freed.ALWAYS
)


def calibrate(build: Builder, with_questions: bool) -> str:
    settings = CalibrateSettings(shards=build.shards)
    needs = source_and_text(build, CALIBRATION) | (questions(build) if with_questions else {})
    return build.add(CALIBRATE, settings, needs, after=checks(build))


class GradientSettings(Record):
    seed: int
    # For the Fisher information: on a few windows only, with labels that the model samples.
    sampled_labels: bool = False


GRADIENTS = Stage("gradients", "calibrate", "find the gradients", GradientSettings, costs.gradients, freed=Freed.ALWAYS)


def gradients(build: Builder, sampled_labels: bool = False) -> str:
    settings = GradientSettings(seed=build.recipe.seed)
    needs = source_and_text(build, CALIBRATION)
    if sampled_labels:
        settings = settings.replace(sampled_labels=True)
    else:
        needs |= questions(build)
    return build.add(GRADIENTS, settings, needs, after=checks(build))


class StatisticsSettings(Record):
    shards: int | list[int]
    shard: int


STATISTICS = Stage(
    "statistics",
    "statistics",
    "gather the statistics of {part}",
    StatisticsSettings,
    costs.statistics,
    freed=Freed.ALWAYS,
)


@cache
def statistics(build: Builder) -> dict[str, str]:
    """Of each shard, as entries of other jobs' needs."""
    needs = source_and_text(build, CALIBRATION)
    needs |= {"states": calibrate(build, with_questions=False), "gradients": gradients(build, sampled_labels=True)}
    jobs = {}
    for shard in range(build.shard_count):
        settings = StatisticsSettings(shards=build.shards, shard=shard)
        jobs[f"statistics {shard}"] = build.add(STATISTICS, settings, needs, after=checks(build), shard=shard)
    return jobs


class RankSettings(Record):
    sparsity: str
    method: str
    damping: float


RANK = Stage("rank", "calibrate", "measure the harm of pruning each layer", RankSettings, costs.rank)


def rank(build: Builder) -> str:
    recipe = build.recipe
    settings = RankSettings(sparsity=str(recipe.sparsity), method=recipe.method, damping=recipe.damping)
    needs = source_and_text(build, CALIBRATION) | questions(build) | {"gradients": gradients(build)}
    return build.add(RANK, settings, needs, after=checks(build))


class MeasureSettings(Record):
    sparsity: str
    target: str


MEASURE = Stage("measure", "measure", "measure how sensitive each layer is", MeasureSettings, costs.measure)


def measure(build: Builder) -> str:
    """It tries pruning even for a recipe that has none, so that the next goal finds all that it needs."""
    settings = MeasureSettings(sparsity=str(build.recipe.sparsity or Recipe.sparsity), target=build.recipe.target)
    needs = source_and_text(build, CALIBRATION) | statistics(build)
    needs["gradients"] = gradients(build, sampled_labels=True)
    return build.add(MEASURE, settings, needs, after=checks(build))


LOCATE = Stage("locate", "export", "find the weights in {model}", PeerIdentity, costs.locate)


@cache
def layout(build: Builder) -> dict[str, str]:
    """Of `gguf_base`, if there is one, as an entry of other jobs' needs."""
    if build.base is None:
        return {}
    identity, user_files = build.base
    return {"layout": build.add(LOCATE, identity, {"source": download(build)}, user_files=user_files)}


@cache
def findings(build: Builder) -> dict[str, str]:
    """The jobs that the recipe's plan is made from."""
    needs = dict(layout(build))
    if build.recipe.goal:
        needs["measurements"] = measure(build)
    if build.recipe.dense_share and not build.recipe.goal:
        needs["ranking"] = rank(build)
    return needs


@cache
def compression(build: Builder) -> Compression:
    """All the settings that shape the recipe's weights."""
    settings = build.recipe.compression()
    if CALIBRATION in build.texts:
        request = build.texts[CALIBRATION].request
        settings = settings.replace(calibration=WindowSettings.model_validate(request.as_json()))
    if build.base:
        settings = settings.replace(gguf_base=build.base.identity.name)
    if build.recipe.approach.calibrated:
        settings = settings.replace(shards=build.shards)
    if settings.goal and build.attempts:
        settings = settings.replace(goal=settings.goal.replace(attempts=list(build.attempts)))
    return settings


@cache
def evidence(build: Builder) -> dict[str, str]:
    """All the jobs that shape the recipe's weights."""
    needs = {"source": download(build)}
    if CALIBRATION in build.texts:
        needs["windows"] = windows(build, CALIBRATION)
    if build.recipe.prunes_with_data:
        needs |= {"states": calibrate(build, with_questions=True), **questions(build)}
    if build.recipe.needs_statistics:
        needs |= statistics(build)
    if (build.recipe.prunes_with_data and build.recipe.approach.gradients) or "ranking" in findings(build):
        needs["gradients"] = gradients(build)
    if build.recipe.rearranges:
        needs["sampled gradients"] = gradients(build, sampled_labels=True)
    return needs | findings(build)


@cache
def recipe_folder(build: Builder) -> str:
    """It is merge's own folder, and holds those of the recipe's other jobs.

    Merge's version is in its receipt and not in this name, or raising it would move the shards too.
    """
    rounding_version = ROUNDING_VERSION if build.recipe.rounds else 1
    key = key_of([compression(build).as_json(), build.shards, evidence(build), PRUNE.version, rounding_version])
    return f"{build.model_folder}/{build.recipe.label}-{key}"


PLAN = Stage("plan", "plan", "plan each tensor's format", Compression, costs.light)


@cache
def plan(build: Builder) -> dict[str, str]:
    """As an entry of other jobs' needs."""
    after = {"check": check(build, build.recipe)}
    return {PLAN_ROLE: build.add(PLAN, compression(build), findings(build), after=after, parent=recipe_folder(build))}


class ShardSettings(Record):
    recipe: Compression
    shards: int | list[int]
    shard: int


PRUNE = Stage("prune", "prune", "{verb} {part}", ShardSettings, costs.prune, freed=Freed.ONCE_MERGED)
VERIFY = Stage("verify", "verify", "verify {part}", ShardSettings, costs.verify)


def prune(build: Builder, shard: int) -> str:
    settings = ShardSettings(recipe=compression(build), shards=build.shards, shard=shard)
    needs = evidence(build) | plan(build)
    if shard and build.recipe.needs_statistics:  # the first shard holds the head, whose statistics are in the last
        others = statistics(build).keys() - {f"statistics {shard}"}
        needs = {role: folder for role, folder in needs.items() if role not in others}
    return build.add(PRUNE, settings, needs, after=checks(build), parent=recipe_folder(build), shard=shard)


def verify(build: Builder, shard: int) -> str:
    settings = ShardSettings(recipe=compression(build), shards=build.shards, shard=shard)
    needs = {"source": download(build), "shard": prune(build, shard), **plan(build)}
    return build.add(VERIFY, settings, needs, parent=recipe_folder(build), shard=shard)


MERGE = Stage("merge", "merge", "write model.tbm", NoSettings, costs.merge)


@cache
def merge(build: Builder) -> str:
    needs = {"source": download(build), **plan(build)}
    for shard in range(build.shard_count):
        needs[f"shard {shard}"] = prune(build, shard)
        needs[f"verified {shard}"] = verify(build, shard)
    return build.add(MERGE, NoSettings(), needs, folder=recipe_folder(build))


class DistillJobSettings(Record):
    settings: DistillSettings


DISTILL = Stage("distill", "distill", "distill from the original model", DistillJobSettings, costs.distill)
VERIFY_DISTILLED = Stage("verify_distilled", "verify", "verify the distilled model", NoSettings, costs.verify)


def distill(build: Builder) -> str:
    recipe = build.recipe
    needs = source_and_text(build, DISTILLATION) | {"start": merge(build), **plan(build)}
    text = build.texts[DISTILLATION].request.text
    if text.has_content_of(build.texts[EVALUATION].request.text) or text.kind == "images":
        needs["held out"] = windows(build, EVALUATION)
    settings = DistillSettings(
        tokens=recipe.distill_tokens, rate=recipe.distill_rate, devices=recipe.distill_devices, seed=recipe.seed
    )
    return build.add(DISTILL, DistillJobSettings(settings=settings), needs, parent=recipe_folder(build))


@cache
def final_model(build: Builder) -> dict[str, str]:
    """The needs of a job that reads the model.tbm that ships."""
    if not build.recipe.distill_tokens:
        return {"model": merge(build)}
    needs = {"model": distill(build), "start": merge(build), **plan(build)}
    verified = build.add(VERIFY_DISTILLED, NoSettings(), needs, parent=recipe_folder(build))
    return {"model": distill(build), "verified": verified}


class ExportSettings(Record):
    target: str


EXPORT = Stage("export", "export", "export as {target}", ExportSettings, costs.export, version=3)


def export(build: Builder) -> str:
    """Its files lie beside model.tbm. The name of that folder covers the target, so its own needs no digest."""
    needs = final_model(build) | plan(build) | layout(build)
    settings = ExportSettings(target=build.recipe.target)
    user_files = build.base.user_files if build.base else None
    return build.add(EXPORT, settings, needs, folder=export_folder(needs["model"]), user_files=user_files)


def export_folder(model_folder: str) -> str:
    return f"{model_folder}/{EXPORT.name}"


def shipped(build: Builder) -> dict[str, str]:
    """The needs of a job that judges the file which the target runs."""
    if TARGETS[build.recipe.target].is_export:
        return final_model(build) | {"export": export(build)} | layout(build)
    return final_model(build)


class SmokeSettings(Record):
    prompt: str
    max_tokens: int
    device: str


SMOKE = Stage("smoke", "smoke", "check that the model runs", SmokeSettings, costs.smoke, version=3)


def smoke(build: Builder) -> str:
    recipe = build.recipe
    needs = dict(final_model(build))
    if build.model.task != LANGUAGE:
        needs["windows"] = windows(build, EVALUATION)
    settings = SmokeSettings(prompt=recipe.prompt, max_tokens=recipe.max_tokens, device=recipe.device)
    return build.add(SMOKE, settings, needs, after=checks(build), parent=recipe_folder(build))


class EvaluateSettings(Record):
    latency: bool = False  # whether it is timed on the samples, as a model that writes no text is


BASELINE = Stage("baseline", "evaluate", "evaluate the original model", NoSettings, costs.baseline)
EVALUATE = Stage("evaluate", "evaluate", "evaluate the compressed model", EvaluateSettings, costs.evaluate, version=3)


def held_out(build: Builder) -> dict[str, str]:
    """The needs of a job that holds a model against the dense one."""
    baseline = build.add(BASELINE, NoSettings(), source_and_text(build, EVALUATION), after=checks(build))
    return source_and_text(build, EVALUATION) | {"baseline": baseline}


def evaluate(build: Builder) -> str:
    needs = shipped(build) | held_out(build)
    settings = EvaluateSettings() if build.model.task == LANGUAGE else EvaluateSettings(latency=True)
    return build.add(EVALUATE, settings, needs, parent=recipe_folder(build))


class AnswerSettings(Record):
    probes: str  # their digest


ANSWER = Stage("answer", "evaluate", "question {model}", AnswerSettings, costs.answer, version=3)


def answer(build: Builder, model: dict[str, str], user_files: dict[str, str] | None = None) -> str:
    settings = AnswerSettings(probes=digest(build.probes))
    return build.add(ANSWER, settings, model, after=checks(build), user_files=user_files)


PEER = Stage("peer", "peers", "{verb} {model}", PeerIdentity, costs.peer, freed=Freed.ON_REQUEST)
PEER_BASE = Stage("peer_base", "peers", "prepare for llama-quantize", NoSettings, costs.peer_base, freed=Freed.ALWAYS)
PEER_QUANTIZE = Stage(
    "peer_quantize",
    "peers",
    "make {model} with llama-quantize",
    PeerIdentity,
    costs.peer_quantize,
    freed=Freed.ON_REQUEST,
)
PEER_EVALUATE = Stage("peer_evaluate", "evaluate", "evaluate {model}", PeerIdentity, costs.evaluate)


def peer_findings(build: Builder) -> dict[str, str]:
    """What judges each peer, as entries of the report's needs."""
    source = {"source": download(build)}
    needs = {}
    for index, (identity, user_files) in enumerate(build.peers):
        if identity.quantizer:
            base = build.add(PEER_BASE, NoSettings(), source_and_text(build, CALIBRATION) | statistics(build))
            peer = build.add(PEER_QUANTIZE, identity, {"base": base}, user_files=user_files)
            user_files = {}  # which were the program
        else:
            peer = build.add(PEER, identity, source, user_files=user_files)
        judged = source | {"peer": peer}
        needs[f"peer {index}"] = build.add(PEER_EVALUATE, identity, judged | held_out(build), user_files=user_files)
        if build.probes:
            needs[f"peer's answers {index}"] = answer(build, judged, user_files)
    return needs


class ReportSettings(Record):
    max_kl: float | None
    min_kept: float | None


REPORT = Stage("report", "report", "write the report", ReportSettings, costs.light, version=3)
COMPARE = Stage("compare", "report", "compare the recipes", NoSettings, costs.light, version=3)


def report(build: Builder) -> str:
    needs = {**shipped(build), **findings(build), **plan(build), "smoke": smoke(build), "evaluate": evaluate(build)}
    if build.recipe.distill_tokens:
        needs["start"] = merge(build)
    if build.probes and build.model.task == LANGUAGE:
        needs["dense answers"] = answer(build, {"source": download(build)})
        needs["answers"] = answer(build, shipped(build))
    needs |= peer_findings(build)
    needs |= {role: windows(build, role) for role in build.texts if role != QUESTIONS} | questions(build)
    settings = ReportSettings(max_kl=build.recipe.max_kl, min_kept=build.recipe.min_kept)
    after = {"check": check(build, build.recipe)}
    return build.add(REPORT, settings, needs, after=after, parent=recipe_folder(build))


_ALL: tuple[Stage, ...] = (
    *(CHECK, DATASET, DOWNLOAD, WINDOWS),
    *(CALIBRATE, GRADIENTS, STATISTICS, RANK, MEASURE, LOCATE, PLAN, PRUNE, VERIFY, MERGE, DISTILL, VERIFY_DISTILLED),
    *(PEER, PEER_BASE, PEER_QUANTIZE, PEER_EVALUATE),
    *(EXPORT, SMOKE, BASELINE, EVALUATE, ANSWER, REPORT, COMPARE),
)
STAGES = {stage.name: stage for stage in _ALL}


def build_graph(
    recipes: list[Recipe],
    inputs: Inputs,
    starts: list[int] | None = None,
    current_attempt: Callable[[Builder], Builder] | None = None,
) -> Graph:
    """`starts` gives the first block of each shard, in place of an even split. attempts.py has `current_attempt`."""
    probes = load_probes(recipes[0].probes)
    model = inputs.model(recipes[0].model, recipes[0].revision, recipes[0].base_model)
    peers = choose_peers(recipes[0].compare_with, inputs)
    if peers and model.task != LANGUAGE:
        raise TensorbitError(f"compare_with is for language models, and {model.identity.name} writes no text.")
    base = choose_base(recipes[0].gguf_base, inputs)
    if base and model.task != LANGUAGE:
        raise TensorbitError(f"gguf_base is for language models, and {model.identity.name} writes no text.")
    texts = choose_texts(recipes, inputs, model, makes_peers=any(peer.identity.quantizer for peer in peers))
    jobs: dict[str, Job] = {}
    outcomes = []
    for recipe in recipes:
        build = Builder(recipe, recipes, model, texts, probes, peers, base, starts or recipe.shards, jobs)
        if current_attempt:
            build = current_attempt(build)
        folder = report(build)
        outcomes.append(
            Outcome(model=final_model(build)["model"], one_shot=merge(build), quality=evaluate(build), report=folder)
        )
    comparison = None
    if len(recipes) > 1:
        reports = {f"report {index}": outcome.report for index, outcome in enumerate(outcomes)}
        comparison = build.add(COMPARE, NoSettings(), reports)
    return Graph(jobs=jobs, model=model, outcomes=outcomes, comparison=comparison)
