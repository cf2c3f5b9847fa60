"""The size that a recipe's file will have, from the best evidence that the results hold."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorbit.pipeline.graph import Outcome
from tensorbit.pipeline.session import Session
from tensorbit.pipeline.steps import compression_of, finished_plan
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.options import open_options
from tensorbit.provenance import Compression, Goal
from tensorbit.targets import TARGETS

NOTHING_FREE = Goal(free_bits=False, free_table_bits=False, free_pattern=False)


class SizeForecast(NamedTuple):
    file_bytes: float
    qualifier: str  # such as "about" or "at most", or empty where the size is known


def forecast_size(session: Session, outcome: Outcome, inventories: Mapping[str, Inventory]) -> SizeForecast:
    """`inventories` has that of each check."""
    results = session.results
    due = session.audit.due
    merge = session.graph.jobs[outcome.one_shot]
    file = f"{outcome.model}/{TARGETS[session.recipe.target].weights_file}"
    if outcome.model not in due and (stamp := results.stamp(file)):
        return SizeForecast(stamp.size, "")
    plan = finished_plan(results, merge, due)
    if plan and plan.prediction:
        return SizeForecast(plan.prediction.size, "")
    recipe = compression_of(session.graph, outcome)
    inventory = inventories[session.graph.jobs[outcome.report].after["check"]]
    if recipe.goal and (most_bytes := recipe.goal.most_bytes(inventory.source_bytes, inventory.weight_count)):
        return SizeForecast(most_bytes, "at most")
    return _from_inventory(inventory, recipe)


def source_bytes(session: Session) -> int:
    files = session.graph.model.identity.files
    return sum(file.size for name, file in files.items() if name.endswith(".safetensors"))


def _from_inventory(inventory: Inventory, recipe: Compression) -> SizeForecast:
    """Plain settings are a goal that leaves one option for each tensor."""
    options = open_options(inventory, recipe.replace(goal=recipe.goal or NOTHING_FREE), {}, inventory.ties)
    largest = options.other_bytes + sum(max(option.size for option in item.options) for item in options.items)
    if recipe.goal:
        return SizeForecast(largest, "at most")
    return SizeForecast(largest, "about" if recipe.keep_dense else "")  # the dense layers are yet to be chosen
