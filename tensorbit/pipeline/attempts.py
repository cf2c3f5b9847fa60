"""A plan for a KL floor rests on an estimate. If the measured KL shows that to be wrong, the run plans again.

Each attempt has its own folder, since what the earlier ones measured is among its settings. So which attempt is
the current one follows from the results alone, and a killed run finds its place again.
"""

from dataclasses import replace
from typing import NamedTuple

from tensorbit.evaluate.results import Quality
from tensorbit.pipeline import integrity, judging, making
from tensorbit.pipeline.builder import Builder
from tensorbit.pipeline.graph import PLAN_ROLE
from tensorbit.planning.plan import Plan
from tensorbit.provenance import MOST_ATTEMPTS, Attempt
from tensorbit.storage import Folder

WASTEFUL = 0.5  # of the floor. A model below this could be about half a bit smaller for each weight.


class _Tried(NamedTuple):
    build: Builder
    attempt: Attempt
    can_lose_more: bool


def current_attempt(results: Folder, build: Builder) -> Builder:
    """The first attempt that has not been measured, or the best one if no other is needed."""
    goal = build.recipe.goal
    if goal is None or goal.max_kl is None:
        return build
    tried: list[_Tried] = []
    while len(tried) < MOST_ATTEMPTS:
        candidate = replace(build, attempts=tuple(earlier.attempt for earlier in tried))
        latest = _measured(results, candidate)
        if latest is None:
            return candidate
        tried.append(latest)
        kl = latest.attempt.measured_kl
        misses = kl > goal.max_kl
        wastes = 0 < kl < WASTEFUL * goal.max_kl and latest.can_lose_more
        if not misses and not wastes:
            break
    passing = [one for one in tried if one.attempt.measured_kl <= goal.max_kl]
    return max(passing, key=lambda one: one.attempt.estimated_kl, default=tried[-1]).build


def _measured(results: Folder, build: Builder) -> _Tried | None:
    scratch = replace(build, jobs={})  # an attempt that is over adds nothing to the run's graph
    plan_folder = making.plan(scratch)[PLAN_ROLE]
    evaluate_folder = judging.evaluate(scratch)
    for folder in (plan_folder, evaluate_folder):
        receipt = integrity.read_receipt(results, folder)
        origin = integrity.current_origin(results, scratch.jobs[folder])
        if receipt is None or not receipt.is_from(origin, build.model) or not integrity.is_sound(results, receipt):
            return None
    prediction = Plan.read(results.fetch(f"{plan_folder}/plan.json")).prediction
    assert prediction is not None
    quality = Quality.read(results.fetch(f"{evaluate_folder}/quality.json"))
    attempt = Attempt(estimated_kl=prediction.kl / prediction.correction, measured_kl=quality.kl_divergence)
    return _Tried(build, attempt, prediction.can_lose_more)
