"""The plan for a goal: the best model within a size, or the smallest or sparsest one under a KL divergence."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorbit.errors import TensorbitError
from tensorbit.planning.form import Form
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.knapsack import best_within, total
from tensorbit.planning.measurements import Measurements
from tensorbit.planning.options import Item, Options, open_options
from tensorbit.planning.plan import Plan, Prediction
from tensorbit.progress import size
from tensorbit.provenance import Compression, Goal
from tensorbit.targets import TARGETS

FILL = 0.97  # of max_size, at least
# The share of max_kl that each attempt aims at. The second knows the estimate's error, and the last must not miss.
AIMS = (0.9, 0.95, 0.85)
SPEED_PRICE = 0.4  # a plan that decodes 10% slower must lose 4% less
BYTES_FOR_KL = 0.15  # 1% more bytes lose about 7% less
SAFETY = 1.25  # by which a floor that is suggested exceeds the estimate
DENSE_REASON = "the goal is met better without pruning it"


class Choice(NamedTuple):
    forms: list[Form]  # of each item
    size: int
    kl: float
    dense_weights: int
    delay: float


@dataclass(frozen=True)
class Chooser:
    """Arrays are [items, options]. An item with fewer options repeats its first."""

    options: Options
    sizes: np.ndarray
    kl: np.ndarray
    dense_weights: np.ndarray
    delays: np.ndarray  # what a slow format adds to decoding, as bytes that would take as long to read

    @classmethod
    def of(cls, options: Options, measurements: Measurements, correction: float = 1.0) -> "Chooser":
        width = max(len(item.options) for item in options.items)
        sizes = []
        kl = []
        dense_weights = []
        delays = []
        for item in options.items:
            padded = item.options + [item.options[0]] * (width - len(item.options))
            harms = [measurements.harm[key] for key in item.keys]
            sizes.append([option.size for option in padded])
            kl.append([correction * sum(harm.of(option.form) for harm in harms) for option in padded])
            dense_weights.append([0 if option.form.pattern else item.weights for option in padded])
            delays.append([option.size * option.form.slowdown for option in padded])
        return cls(options, np.array(sizes, float), np.array(kl), np.array(dense_weights, float), np.array(delays))

    def best_within_size(self, most_bytes: int) -> Choice | None:
        """Minimise the KL divergence, with a price on the time that slow formats add to decoding."""
        budget = most_bytes - self.options.other_bytes
        best = min(self._candidates(self.kl, self.sizes, budget), key=lambda choice: choice.kl, default=None)
        if best is None or not best.delay:
            return best
        price = SPEED_PRICE * best.kl / (best.size + best.delay)
        candidates = self._candidates(self.kl + price * self.delays, self.sizes, budget)
        return min(candidates, key=lambda choice: choice.kl + price * choice.delay)

    def smallest_under(self, most_kl: float) -> Choice | None:
        price = SPEED_PRICE * BYTES_FOR_KL
        candidates = self._candidates(self.sizes + price * self.delays, self.kl, most_kl)
        return min(candidates, key=lambda choice: choice.size + price * choice.delay, default=None)

    def sparsest_under(self, most_kl: float) -> Choice | None:
        candidates = self._candidates(self.dense_weights, self.kl, most_kl)
        return min(candidates, key=lambda choice: choice.dense_weights, default=None)

    def least_kl(self) -> float:
        return total(self.kl, self.kl.argmin(1))

    def least_kl_with_pruning(self) -> float:
        """With the one matrix pruned that loses least by it."""
        rise = self.kl - self.kl.min(1, keepdims=True)
        return self.least_kl() + float(rise[self.dense_weights == 0].min())

    def _candidates(self, loss: np.ndarray, spend: np.ndarray, budget: float) -> Iterator[Choice]:
        """The best choice for each width of the tables, whose steps are too large for one price to settle."""
        items = self.options.items
        tables = [index for index, item in enumerate(items) if item.is_table]
        matrices = [index for index, item in enumerate(items) if not item.is_table]
        for table_options in itertools.product(*(range(len(items[index].options)) for index in tables)):
            chosen = np.zeros(len(items), int)
            chosen[tables] = table_options
            left = budget - total(spend[tables], chosen[tables])
            matrix_options = best_within(loss[matrices], spend[matrices], left)
            if matrix_options is not None:
                chosen[matrices] = matrix_options
                yield self._choice(chosen)

    def _choice(self, chosen: np.ndarray) -> Choice:
        return Choice(
            forms=[_form(item, option) for item, option in zip(self.options.items, chosen, strict=True)],
            size=self.options.other_bytes + int(total(self.sizes, chosen)),
            kl=total(self.kl, chosen),
            dense_weights=int(total(self.dense_weights, chosen)),
            delay=total(self.delays, chosen),
        )


def _form(item: Item, option: int) -> Form:
    return item.options[option if option < len(item.options) else 0].form


def plan_from_goal(inventory: Inventory, recipe: Compression, measurements: Measurements) -> Plan:
    goal = recipe.goal
    assert goal is not None
    pruning_harm = {key: harm.pruning for key, harm in measurements.harm.items()}
    options = open_options(inventory, recipe, pruning_harm, measurements.tied)
    correction = goal.correction()
    chooser = Chooser.of(options, measurements, correction)
    if most_bytes := goal.most_bytes(inventory.source_bytes, inventory.weight_count):
        choice = chooser.best_within_size(most_bytes)
        if choice is None:
            raise too_small(inventory, recipe, options)
        if goal.free_bits and choice.size < FILL * most_bytes and choice.kl > chooser.least_kl():
            # A table's next format does not fit, and the blocks have nothing finer than their source's type.
            wider = Chooser.of(
                open_options(inventory, recipe, pruning_harm, measurements.tied, unrounded=True),
                measurements,
                correction,
            )
            filling = wider.best_within_size(most_bytes)
            choice = filling if filling and filling.kl < choice.kl else choice
    else:
        choice = _under_floor(chooser, goal)

    forms = dict.fromkeys(inventory.tensors, Form())
    reasons = dict(options.dense_reasons)
    is_pruned = any(form.pattern for form in choice.forms)
    for item, form in zip(options.items, choice.forms, strict=True):
        forms |= dict.fromkeys(item.tensors, form)
        if is_pruned and not form.pattern and not item.is_table:
            reasons = dict.fromkeys(item.tensors, DENSE_REASON) | reasons
    if goal.free_bits:
        can_lose_more = choice.size > options.smallest
    else:
        can_lose_more = choice.dense_weights > int(chooser.dense_weights.min(1).sum())
    prediction = Prediction(size=choice.size, kl=choice.kl, correction=correction, can_lose_more=can_lose_more)
    return Plan(tensors=forms, tables=inventory.tables, dense_reasons=reasons, prediction=prediction)


def _under_floor(chooser: Chooser, goal: Goal) -> Choice:
    """A floor that only the best plan is estimated to keep gets that plan: the run will show."""
    assert goal.max_kl is not None
    least = chooser.least_kl() if goal.free_bits else chooser.least_kl_with_pruning()
    if least > goal.max_kl:
        raise _too_strict(goal, least, always_pruned=bool((chooser.dense_weights.max(1) == 0).any()))
    aim = max(AIMS[len(goal.attempts)] * goal.max_kl, least * (1 + 1e-9))
    choice = chooser.smallest_under(aim) if goal.free_bits else chooser.sparsest_under(aim)
    assert choice is not None
    return choice


def require_reachable_size(inventory: Inventory, recipe: Compression) -> None:
    """Refuse a max_size from the tensors' shapes alone."""
    most_bytes = recipe.goal.most_bytes(inventory.source_bytes, inventory.weight_count) if recipe.goal else None
    if most_bytes:
        options = open_options(inventory, recipe, {}, inventory.ties)
        if options.smallest > most_bytes:
            raise too_small(inventory, recipe, options)


def too_small(inventory: Inventory, recipe: Compression, options: Options) -> TensorbitError:
    goal = recipe.goal
    assert goal is not None
    most_bytes = goal.most_bytes(inventory.source_bytes, inventory.weight_count) or 0
    megabytes = rounded_up(options.smallest / 1e6, 3)
    share = rounded_up(options.smallest / inventory.source_bytes, 3)
    bits = rounded_up(8 * options.smallest / inventory.weight_count, 3)
    message = (
        f"max_size is {size(most_bytes)}, and {inventory.model} cannot get so small. "
        f"The nearest goal that can be met is max_size={megabytes:g}MB, which is {share:g} of the source, "
        f"or {bits:g}bpw."
    )
    fixed = [] if goal.free_bits else ["bits"]
    if goal.free_bits and not goal.free_table_bits:
        fixed.append("table_bits")
    if TARGETS[recipe.target].is_export:
        fixed.append("target")
    elif recipe.sparsity == "none":
        fixed.append("sparsity")
    if fixed:
        message += f" Leave out {' and '.join(fixed)} to get smaller."
    return TensorbitError(message)


def _too_strict(goal: Goal, least: float, always_pruned: bool) -> TensorbitError:
    if goal.free_bits:
        cause = f"even 8 bits everywhere would give a KL divergence of about {least:.2g}"
    else:
        cause = f"pruning even one layer would give a KL divergence of about {least:.2g}"
    message = (
        f"max_kl is {goal.max_kl:g}, and {cause}. "
        f"The nearest goal that can be met is max_kl={rounded_up(SAFETY * least, 2):g}."
    )
    if always_pruned:
        message += " Pruning costs most of that, so leave out sparsity to get lower."
    return TensorbitError(message)


def rounded_up(value: float, digits: int) -> float:
    """To so many significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) + 1 - digits)
    return float(f"{math.ceil(value / unit) * unit:.{digits}g}")
