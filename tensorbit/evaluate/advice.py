"""Suggest the goals and settings that would make a compressed model better."""

import math
from collections.abc import Iterator, Sequence

from tensorbit.evaluate.verdict import CLOSE, Assessment
from tensorbit.planning.forecast import Forecast, Forecaster
from tensorbit.planning.from_goal import rounded_up
from tensorbit.provenance import Compression
from tensorbit.targets import TARGETS

CLOSE_KL = 0.05  # the language models that were measured at this are close, by their answers too
LEAST_GAIN = 3  # a suggestion divides the KL divergence by this, unless only max_kl was missed
GATE_MARGIN = 0.8  # of max_kl, to aim at
PRUNING_ALLOWANCE = 1.5  # whoever prunes wants sparsity, and gets a floor so much nearer to the border


def _needs_advice(assessment: Assessment) -> bool:
    return assessment.verdict != CLOSE or assessment.misses_max_kl or assessment.misses_min_kept


def forecasts(assessment: Assessment, forecaster: Forecaster | None) -> list[Forecast] | None:
    """Forecast a goal of size that would be good enough, and for a model that was pruned, a goal of sparsity too."""
    if forecaster is None or not _needs_advice(assessment):
        return None
    target = _target_kl(assessment)
    candidates = [forecaster.smallest_under(target)]
    if _wants_pruning(forecaster.recipe) and target > 0:
        floor = min(rounded_up(PRUNING_ALLOWANCE * target, 1), assessment.max_kl or math.inf)
        own_goal = forecaster.recipe.goal
        if own_goal is None or own_goal.max_kl != floor:
            candidates.append(forecaster.sparsest_under(floor))
    kl = assessment.quality.kl_divergence
    return [one for one in candidates if one and one.kl < kl]


def _wants_pruning(recipe: Compression) -> bool:
    """Not if the goal was free to do without it, or the target gains nothing from a share of pruned layers."""
    only_wants_small = recipe.goal is not None and recipe.goal.free_bits and recipe.goal.free_pattern
    return recipe.sparsity != "none" and not only_wants_small and not TARGETS[recipe.target].is_export


def advice(assessment: Assessment, goals: Sequence[Forecast] | None = None) -> list[str]:
    """Return settings to try, each with what to expect. `goals` is None if nothing could be forecast."""
    if not _needs_advice(assessment):
        return []
    recipe = assessment.recipe
    suggestions = []
    if recipe and recipe.method == "magnitude":
        suggestions.append("method=ehap: it repairs each layer from sample text, and loses far less")
    suggestions += map(str, goals or ())
    target = _target_kl(assessment)
    if goals is None and not suggestions and target > 0:
        suggestions.append(f"bits=auto max_kl={target:.2g}: the smallest file within that KL divergence")
    return suggestions + list(_hints(assessment))


def _target_kl(assessment: Assessment) -> float:
    """The KL divergence at which the model would likely be close, and pass its gates."""
    kl = assessment.quality.kl_divergence
    targets = [CLOSE_KL]
    if assessment.max_kl is not None:
        targets.append(GATE_MARGIN * assessment.max_kl)
    if not 0 < kl < math.inf:
        return min(targets)
    if assessment.verdict == CLOSE and not assessment.misses_min_kept:
        return targets[-1]
    targets.append(kl / LEAST_GAIN)
    sign = assessment.deciding_sign
    if not assessment.quality.is_language_model and sign.loss > 0:
        # Labels change in proportion to the error in the logits, whose square the KL divergence follows.
        targets.append(kl * (sign.limits.degraded / sign.loss) ** 2 / 2)
    return min(targets)


def _hints(assessment: Assessment) -> Iterator[str]:
    """Name the settings that help, and that no goal chooses."""
    recipe = assessment.recipe
    if recipe is None:
        return
    if assessment.dense_answers.chat and recipe.calibration and not recipe.calibration.text.chats:
        yield "calibration=self+YOUR_TEXT: a chat model does better when it is calibrated on chats too"
    if not assessment.quality.is_language_model and not recipe.distill:
        yield "distill_tokens=256k: a short training wins back some of the loss, at the same size"
