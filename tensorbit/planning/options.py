"""The forms that a goal leaves open for each matrix, and the size of the container that results."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tensorbit.formats.writer import tensor_bytes
from tensorbit.number_formats import BY_BITS, LEAST_NOISY, SOURCE_BITS, NumberFormat
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.planning.form import Form
from tensorbit.planning.from_settings import can_round, dense_reasons
from tensorbit.planning.inventory import Inventory
from tensorbit.provenance import Compression

# Of the index and the provenance, beyond what is counted: the calibration text's facts, and a distillation's curve.
SPARE_BYTES = 1500


class Option(NamedTuple):
    form: Form
    size: int  # bytes in the container


class Item(NamedTuple):
    """A matrix or a table, whose tensors get one form."""

    tensors: list[str]
    weights: int
    is_table: bool
    options: list[Option]

    @property
    def key(self) -> str:
        return self.tensors[0]


class Options(NamedTuple):
    items: list[Item]
    other_bytes: int  # of the container, whatever is chosen
    dense_reasons: dict[str, str]

    @property
    def smallest(self) -> int:
        return self.other_bytes + sum(min(option.size for option in item.options) for item in self.items)


def open_options(
    inventory: Inventory, recipe: Compression, pruning_harm: Mapping[str, float], tied: Collection[str]
) -> Options:
    """`pruning_harm` serves a numeric `keep_dense`. `tied` tensors take no space."""
    assert recipe.goal is not None
    pattern = parse_sparsity(recipe.sparsity)
    reasons = dense_reasons(inventory, recipe, pruning_harm)
    formats = _formats(recipe.bits, recipe.goal.free_bits)
    table_formats = _formats(recipe.table_bits, recipe.goal.free_table_bits)

    def item(tensors: list[str], transposed: bool, patterns: list[Pattern | None], is_table: bool) -> Item:
        usable = table_formats if is_table else formats
        if not can_round(inventory, tensors):
            usable = [None]
        entries = {name: inventory.tensors[name].entry for name in tensors}
        options = []
        for form in (Form(own_pattern, number_format) for own_pattern in patterns for number_format in usable):
            size = sum(tensor_bytes(name, form.applied_to(entry, transposed)) for name, entry in entries.items())
            options.append(Option(form, size))
        return Item(tensors, sum(entry.count for entry in entries.values()), is_table, options)

    items = []
    for matrix in inventory.matrices:
        patterns = [pattern]
        if pattern is None or matrix.key in reasons:
            patterns = [None]
        elif recipe.goal.free_pattern:
            patterns = [None, pattern]
        items.append(item(matrix.tensors, matrix.transposed, patterns, is_table=False))
    items += [item([table], False, [None], is_table=True) for table in inventory.tables if table not in tied]

    counted = {*tied, *(name for item in items for name in item.tensors)}
    copied = sum(tensor_bytes(name, shape.entry) for name, shape in inventory.tensors.items() if name not in counted)
    settings = len(json.dumps(recipe.as_json()))
    return Options(items, copied + inventory.carried_bytes + settings + SPARE_BYTES, reasons)


def _formats(bits: int, free: bool) -> list[NumberFormat | None]:
    if free:
        return list(LEAST_NOISY.values())
    return [None] if bits == SOURCE_BITS else [BY_BITS[bits]]
