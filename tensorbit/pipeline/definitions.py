"""The list of all stages, and the graph of a run's jobs.

making.py and judging.py give each stage its settings, its record, and a function that adds its job to the graph.
Such a function first calls those of the jobs that it needs, so `build_graph` only has to ask for the reports.
Settings and the roles in `needs` are in the digests that name users' folders, so they keep their spelling.
"""

from collections.abc import Callable

from tensorbit.data.probes import load_probes
from tensorbit.errors import TensorbitError
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline.builder import Builder, Stage
from tensorbit.pipeline.graph import Graph, Job, Outcome
from tensorbit.pipeline.inputs import Inputs
from tensorbit.pipeline.judging import (
    ANSWER,
    BASELINE,
    COMPARE,
    EVALUATE,
    PEER,
    PEER_BASE,
    PEER_EVALUATE,
    PEER_QUANTIZE,
    REPORT,
    SMOKE,
    evaluate,
    report,
)
from tensorbit.pipeline.making import (
    CALIBRATE,
    CHECK,
    DATASET,
    DISTILL,
    DOWNLOAD,
    EXPORT,
    GRADIENTS,
    LOCATE,
    MEASURE,
    MERGE,
    PLAN,
    PRUNE,
    RANK,
    STATISTICS,
    VERIFY,
    VERIFY_DISTILLED,
    WINDOWS,
    NoSettings,
    final_model,
    merge,
)
from tensorbit.pipeline.peers import choose_base, choose_peers
from tensorbit.pipeline.texts import choose_texts
from tensorbit.recipe import Recipe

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
