"""Suggest the settings that would make a compressed model better."""

from collections.abc import Iterator
from itertools import islice

from tensorbit.evaluate.verdict import CLOSE, Assessment
from tensorbit.number_formats import BY_BITS, INT4
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.provenance import Compression

MAX_SUGGESTIONS = 3
PATTERNS = Pattern(2, 4), Pattern(6, 8), Pattern(7, 8)  # from the sparsest
KEEP_DENSE_SHARES = 0.25, 0.5
WIDEST_BITS = max(BY_BITS)
ASSUMED_RECIPE = Compression(sparsity="2:4", ignore=[], keep_dense=0.0, method="ehap")  # for another tool's model


def advice(assessment: Assessment) -> list[str]:
    """Return settings to try, with the likeliest to help first. A model that is good enough gets none."""
    if assessment.verdict == CLOSE and not assessment.missed_gates:
        return []
    return list(islice(_suggestions(assessment), MAX_SUGGESTIONS))


def _suggestions(assessment: Assessment) -> Iterator[str]:
    recipe = assessment.recipe or ASSUMED_RECIPE
    calibration = recipe.calibration
    if recipe.method == "magnitude":
        yield "method=ehap"
    if assessment.dense_answers.chat and calibration and not calibration.text.chats:
        yield "calibration=self"
    if recipe.table_bits < WIDEST_BITS:
        yield f"table_bits={WIDEST_BITS}"
    if not assessment.quality.is_language_model and not recipe.distill:
        yield "distill_tokens=256k"
    if pattern := parse_sparsity(recipe.sparsity):
        yield from _ways_to_prune_less(pattern, recipe.keep_dense)
    if recipe.bits < WIDEST_BITS:
        yield f"bits={WIDEST_BITS}"
    if recipe.strategy != "BlockOBS":
        yield "strategy=BlockOBS"
    if calibration:
        yield f"calibration_samples={4 * calibration.count}"


def _ways_to_prune_less(pattern: Pattern, keep_dense: float) -> Iterator[str]:
    yield f"sparsity=none bits={INT4.bits}"
    denser_patterns = [other for other in PATTERNS if other.n / other.m > pattern.n / pattern.m]
    if denser_patterns:
        yield f"sparsity={denser_patterns[0]}"
    larger_shares = [share for share in KEEP_DENSE_SHARES if share > keep_dense]
    if larger_shares:
        yield f"keep_dense={larger_shares[0]}"
