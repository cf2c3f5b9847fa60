"""The forms that a goal leaves open for each matrix, and the size of the file that results."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensorbit.encodings import Entry
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.planning.file_size import bytes_in_file
from tensorbit.planning.form import Form
from tensorbit.planning.from_settings import can_round, dense_reasons, kept_whole
from tensorbit.planning.inventory import Inventory, Matrix
from tensorbit.provenance import Compression, Goal
from tensorbit.targets import TARGETS, Target

# Of the index and the provenance, beyond what is counted: the calibration text's facts, and a distillation's curve.
SPARE_BYTES = 1500


class Option(NamedTuple):
    form: Form
    size: int  # bytes in the target's file


class Item(NamedTuple):
    """A table, a matrix, or matrices that the target fuses. All their tensors get one form."""

    keys: list[str]  # under which they are measured
    tensors: list[str]
    weights: int
    is_table: bool
    options: list[Option]


class Options(NamedTuple):
    items: list[Item]
    other_bytes: int  # of the file, whatever is chosen
    dense_reasons: dict[str, str]

    @property
    def smallest(self) -> int:
        return self.other_bytes + sum(min(option.size for option in item.options) for item in self.items)


def open_options(
    inventory: Inventory,
    recipe: Compression,
    pruning_harm: Mapping[str, float],
    tied: Collection[str],
    unrounded: bool = False,
) -> Options:
    """`pruning_harm` serves a numeric `keep_dense`. `tied` tensors take no space.

    With `unrounded`, a block's matrix may also keep its source's type.
    """
    assert recipe.goal is not None
    target = TARGETS[recipe.target]
    reasons = dense_reasons(inventory, recipe, pruning_harm)
    opener = _Opener(inventory, recipe, recipe.goal, target, kept_whole(inventory, recipe.keep_whole), unrounded)
    items = [opener.layers(matrices, reasons) for matrices in _fused_together(inventory, target)]
    items += [opener.table(table) for table in inventory.tables if table not in tied]
    if inventory.base:
        return Options(items, inventory.base.other_bytes + SPARE_BYTES, reasons)

    counted = {*tied, *inventory.left_out, *(name for item in items for name in item.tensors)}
    copied = [name for name in inventory.tensors if name not in counted]
    other_bytes = sum(bytes_in_file(target, name, inventory.tensors[name].entry) for name in copied)
    other_bytes += inventory.carried_bytes
    if not target.is_export:
        other_bytes += len(json.dumps(recipe.as_json())) + SPARE_BYTES
    return Options(items, other_bytes, reasons)


def _fused_together(inventory: Inventory, target: Target) -> list[list[Matrix]]:
    groups: dict[str, list[Matrix]] = {}
    joined = inventory.base.groups if inventory.base else {}
    for matrix in inventory.matrices:
        groups.setdefault(joined.get(matrix.key) or target.fused_with(matrix.key)[0], []).append(matrix)
    return list(groups.values())


@dataclass(frozen=True)
class _Opener:
    inventory: Inventory
    recipe: Compression
    goal: Goal
    target: Target
    whole: set[str]
    unrounded: bool

    def layers(self, matrices: list[Matrix], dense: Collection[str]) -> Item:
        keys = [matrix.key for matrix in matrices]
        tensors = [name for matrix in matrices for name in matrix.tensors]
        pattern = parse_sparsity(self.recipe.sparsity)
        patterns = [pattern]
        if pattern is None or any(key in dense for key in keys):
            patterns = [None]
        elif self.goal.free_pattern:
            patterns = [None, pattern]
        columns = math.gcd(*(matrix.inputs for matrix in matrices))
        forms = [Form(own, row) for own in patterns for row in self._formats(tensors, columns, own, is_table=False)]
        if self.unrounded:
            forms += [Form(own) for own in patterns]
        return self._item(keys, tensors, forms, matrices[0].transposed, is_table=False)

    def table(self, name: str) -> Item:
        columns = self.inventory.tensors[name].shape[-1]
        forms = [Form(None, row) for row in self._formats([name], columns, None, is_table=True)]
        return self._item([name], [name], forms, transposed=False, is_table=True)

    def _formats(
        self, tensors: list[str], columns: int, pattern: Pattern | None, is_table: bool
    ) -> list[NumberFormat | None]:
        if not can_round(self.inventory, tensors, columns, self.target, self.whole):
            return [None]
        if self.goal.free_table_bits if is_table else self.goal.free_bits:
            return [*self.target.goal_formats(is_table, bool(pattern), columns)] or [None]
        bits = self.recipe.table_bits if is_table else self.recipe.bits
        return [self.target.format_of(bits, is_table, bool(pattern))]

    def _item(self, keys: list[str], tensors: list[str], forms: list[Form], transposed: bool, is_table: bool) -> Item:
        entries = {name: self.inventory.tensors[name].entry for name in tensors}
        options = []
        for form in forms:
            stored = {name: form.applied_to(entry, transposed) for name, entry in entries.items()}
            options.append(Option(form, sum(self._bytes(*named) for named in stored.items())))
        return Item(keys, tensors, sum(entry.count for entry in entries.values()), is_table, options)

    def _bytes(self, name: str, entry: Entry) -> int:
        copies = self.inventory.base.copies.get(name, 0) if self.inventory.base else 1
        return math.ceil(copies * bytes_in_file(self.target, name, entry))
