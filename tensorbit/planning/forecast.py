"""Predict what a goal would give, from what one run has measured."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorbit.number_formats import INT4, INT8, SOURCE_BITS
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.planning.form import Form
from tensorbit.planning.from_goal import AIMS, Chooser, rounded_up
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.measurements import Harm, Measurements
from tensorbit.planning.options import open_options
from tensorbit.planning.plan import Plan
from tensorbit.progress import size
from tensorbit.provenance import Compression, Goal, Provenance
from tensorbit.records import Record

USUAL_SPARSITY = "2:4"
# What stands in for measurements. The figures are those of SmolLM2-135M.
PRUNING_OVER_INT4 = 10  # the harm of 2:4, as a multiple of that of int4
PRUNING_POWER = 3  # harm grows as this power of the share of weights that a pattern removes
SPREAD = 2  # a matrix is from so many times less to so many times more sensitive than the usual one
TABLE_SENSITIVITY = 1.5  # of a weight in a table, beside one in a block


class Forecast(Record):
    goal: str  # as a user types it
    size: int
    kl: float
    pruned_share: float = 0.0  # of the blocks' weights
    rough: bool  # if no matrix was measured by itself

    def __str__(self) -> str:
        about = "roughly" if self.rough else "about"
        text = f"{self.goal}: about {size(self.size)}, KL {about} {self.kl:.2g}"
        if self.pruned_share:
            text += f", with {about} {self.pruned_share:.0%} of the blocks' weights pruned"
        return text


@dataclass(frozen=True)
class Forecaster:
    """Plans as a goal would, with each estimate scaled by how far off it was for the run's own plan."""

    inventory: Inventory
    recipe: Compression
    measurements: Measurements
    correction: float
    rough: bool

    @classmethod
    def of(
        cls, inventory: Inventory, provenance: Provenance, plan: Plan, kl: float, measurements: Measurements | None
    ) -> Self | None:
        """`kl` is what the plan gave. There is no forecaster if that tells nothing about other plans."""
        recipe = provenance.recipe
        if recipe.method == "magnitude":  # which no goal uses
            return None
        rough = measurements is None
        if measurements is None:
            measurements = _stand_in(inventory, parse_sparsity(recipe.sparsity), provenance.tied)
        estimate = sum(harm.of(plan.tensors[key]) for key, harm in measurements.harm.items())
        if not (estimate > 0 and 0 < kl < math.inf):
            return None
        inventory = inventory.replace(source_bytes=provenance.source.weight_bytes)
        return cls(inventory, recipe, measurements, kl / estimate, rough)

    def smallest_under(self, most_kl: float) -> Forecast | None:
        """Find the smallest max_size that keeps a KL divergence, or else comes nearest to it. It prunes nothing."""
        goal = Goal(free_bits=True, free_table_bits=True, free_pattern=False)
        chooser = self._chooser(self.recipe.replace(sparsity="none", keep_dense=0.0, goal=goal))
        smallest = chooser.smallest_under(max(most_kl, chooser.least_kl() * (1 + 1e-9)))
        if smallest is None:
            return None
        share = rounded_up(smallest.size / self.inventory.source_bytes, 2)
        if share > 1:
            return None
        choice = chooser.best_within_size(int(share * self.inventory.source_bytes)) or smallest
        return Forecast(goal=f"max_size={share:g}", size=choice.size, kl=choice.kl, rough=self.rough)

    def sparsest_under(self, floor: float) -> Forecast | None:
        """Keep the run's pattern and width, and prune only what the floor allows. None if that is nothing."""
        recipe = self.recipe
        if recipe.goal and recipe.goal.free_bits:
            recipe = recipe.replace(bits=INT8.bits, table_bits=INT8.bits)
        goal = Goal(max_kl=floor, free_bits=False, free_table_bits=False, free_pattern=True)
        chooser = self._chooser(recipe.replace(keep_dense=0.0, goal=goal))
        choice = chooser.sparsest_under(AIMS[0] * floor)
        if choice is None:
            return None
        pruned = sum(
            item.weights for item, form in zip(chooser.options.items, choice.forms, strict=True) if form.pattern
        )
        if not pruned:
            return None
        settings = [str(goal)]
        if recipe.sparsity != USUAL_SPARSITY:
            settings.append(f"sparsity={recipe.sparsity}")
        if recipe.bits != SOURCE_BITS:
            settings.append(f"bits={recipe.bits}")
        share = pruned / sum(matrix.weights for matrix in self.inventory.matrices)
        return Forecast(goal=" ".join(settings), size=choice.size, kl=choice.kl, pruned_share=share, rough=self.rough)

    def _chooser(self, recipe: Compression) -> Chooser:
        options = open_options(self.inventory, recipe, {}, self.measurements.tied)
        return Chooser.of(options, self.measurements, self.correction)


def _stand_in(inventory: Inventory, pattern: Pattern | None, tied: list[str]) -> Measurements:
    """Take harm to follow the count of weights. Only its proportions matter, since it is scaled afterwards.

    Nothing says which matrices are the sensitive ones, but a goal will find some, so the spread is dealt out in order.
    """
    pruning = 0.0
    if pattern:
        int4_harm = Harm.by_noise(1.0).of(Form(number_format=INT4))
        removed = 1 - pattern.n / pattern.m
        pruning = PRUNING_OVER_INT4 * int4_harm * (removed / 0.5) ** PRUNING_POWER
    harm = {}
    sensitivities = np.geomspace(1 / SPREAD, SPREAD, len(inventory.matrices))
    for matrix, sensitivity in zip(inventory.matrices, sensitivities.tolist(), strict=True):
        rounding = sensitivity * matrix.weights
        harm[matrix.key] = Harm.by_noise(rounding, pruning * rounding)
    for table in inventory.tables:
        if table not in tied:
            harm[table] = Harm.by_noise(TABLE_SENSITIVITY * inventory.tensors[table].entry.count)
    return Measurements(harm=harm, tied=tied)
