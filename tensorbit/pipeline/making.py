"""The stages that make a model, from the check to the export. definitions.py says how a stage is defined."""

from functools import cache

from tensorbit.pipeline import costs
from tensorbit.pipeline.builder import Builder, Freed, Stage, key_of
from tensorbit.pipeline.graph import PLAN_ROLE
from tensorbit.pipeline.texts import CALIBRATION, DISTILLATION, EVALUATION, QUESTIONS, TextRequest, joined_role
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
        joined = {"joined": windows(build, joined_role(role))} if request.joined else {}
        return build.add(WINDOWS, request, {"source": download(build), **joined}, after=after)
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
    "calibrate",
    "calibrate",
    "prepare the calibration text for each shard",
    CalibrateSettings,
    costs.calibrate,
    freed=Freed.ALWAYS,
)


def calibrate(build: Builder, with_questions: bool) -> str:
    settings = CalibrateSettings(shards=build.shards)
    needs = source_and_text(build, CALIBRATION) | (questions(build) if with_questions else {})
    return build.add(CALIBRATE, settings, needs, after=checks(build))


class GradientSettings(Record):
    seed: int
    # For the Fisher information: on a few windows only, with labels that the model samples.
    sampled_labels: bool = False


GRADIENTS = Stage(
    "gradients", "calibrate", "measure which errors matter most", GradientSettings, costs.gradients, freed=Freed.ALWAYS
)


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
    needs = {"source": download(build)}
    return {"layout": build.add(LOCATE, identity, needs, after=checks(build), user_files=user_files)}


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
    text = build.texts[DISTILLATION].request.own_text
    if text.has_content_of(build.texts[EVALUATION].request.own_text) or text.kind == "images":
        needs["held out"] = windows(build, EVALUATION)
    settings = DistillSettings(
        tokens=recipe.distill_tokens, rate=recipe.distill_rate, devices=recipe.distill_devices, seed=recipe.seed
    )
    job_settings = DistillJobSettings(settings=settings)
    return build.add(DISTILL, job_settings, needs, after=checks(build), parent=recipe_folder(build))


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
    folder = export_folder(needs["model"])
    return build.add(EXPORT, settings, needs, after=checks(build), folder=folder, user_files=user_files)


def export_folder(model_folder: str) -> str:
    return f"{model_folder}/{EXPORT.name}"
