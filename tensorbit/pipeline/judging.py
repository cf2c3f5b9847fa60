"""The stages that judge a model and its peers, and report. definitions.py says how a stage is defined."""

from functools import partial

from tensorbit.artifacts import digest
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline import costs
from tensorbit.pipeline.builder import Builder, Freed, Stage
from tensorbit.pipeline.making import (
    NoSettings,
    check,
    checks,
    download,
    export,
    final_model,
    findings,
    layout,
    merge,
    plan,
    questions,
    recipe_folder,
    source_and_text,
    statistics,
    windows,
)
from tensorbit.pipeline.texts import CALIBRATION, EVALUATION, QUESTIONS
from tensorbit.provenance import PeerIdentity
from tensorbit.records import Record
from tensorbit.targets import TARGETS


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
    return build.add(EVALUATE, settings, needs, after=checks(build), parent=recipe_folder(build))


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
    add = partial(build.add, after=checks(build))
    needs = {}
    for index, (identity, user_files) in enumerate(build.peers):
        if identity.quantizer:
            base = add(PEER_BASE, NoSettings(), source_and_text(build, CALIBRATION) | statistics(build))
            peer = add(PEER_QUANTIZE, identity, {"base": base}, user_files=user_files)
            user_files = {}  # which were the program
        else:
            peer = add(PEER, identity, source, user_files=user_files)
        judged = source | {"peer": peer}
        needs[f"peer {index}"] = add(PEER_EVALUATE, identity, judged | held_out(build), user_files=user_files)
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
