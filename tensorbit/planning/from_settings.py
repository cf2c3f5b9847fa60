"""The plan for a recipe that names its pattern and its bits."""

from collections.abc import Mapping, Sequence

from tensorbit.dtypes import PACKABLE
from tensorbit.encodings import Integer
from tensorbit.errors import TensorbitError
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.planning.form import Form
from tensorbit.planning.globs import matches, require_matches
from tensorbit.planning.inventory import Inventory, Matrix
from tensorbit.planning.plan import Plan
from tensorbit.provenance import Compression
from tensorbit.targets import TARGETS, Target


def plan_from_settings(inventory: Inventory, recipe: Compression, harm: Mapping[str, float]) -> Plan:
    """`harm` is what pruning each matrix costs. Only `keep_dense` needs it."""
    pattern = parse_sparsity(recipe.sparsity)
    reasons = dense_reasons(inventory, recipe, harm)
    target = TARGETS[recipe.target]
    forms = dict.fromkeys(inventory.tensors, Form())
    for matrix in inventory.matrices:
        own_pattern = None if matrix.key in reasons else pattern
        number_format = None
        if can_round(inventory, matrix.tensors, target):
            number_format = target.format_of(recipe.bits, is_table=False, pruned=bool(own_pattern))
        forms |= dict.fromkeys(matrix.tensors, Form(own_pattern, number_format))
    for table in inventory.tables:
        if can_round(inventory, [table], target):
            forms[table] = Form(None, target.format_of(recipe.table_bits, is_table=True))
    return Plan(tensors=forms, tables=inventory.tables, dense_reasons=reasons)


def dense_reasons(inventory: Inventory, recipe: Compression, harm: Mapping[str, float]) -> dict[str, str]:
    """The tensors of the matrices that the settings leave unpruned, each with the reason."""
    reasons = unprunable(inventory, parse_sparsity(recipe.sparsity), recipe.ignore)
    prunable = [matrix for matrix in inventory.matrices if matrix.key not in reasons]
    for matrix in _most_harmed(prunable, harm, recipe.keep_dense):
        reasons |= dict.fromkeys(matrix.tensors, "keep_dense: among the most harmed")
    return reasons


def can_round(inventory: Inventory, tensors: Sequence[str], target: Target) -> bool:
    entries = [inventory.tensors[name].entry for name in tensors]
    return all(Integer.suits(entry) and entry.shape[-1] % target.column_multiple == 0 for entry in entries)


def unprunable(inventory: Inventory, pattern: Pattern | None, ignore: Sequence[str]) -> dict[str, str]:
    """The tensors of the matrices that cannot take the pattern, each with the reason. Refuses if none can."""
    require_matches(ignore, [*inventory.tensors, *inventory.parameters])
    if pattern is None:
        return {}
    reasons: dict[str, str] = {}
    for matrix in inventory.matrices:
        if reason := _why_dense(inventory, matrix, pattern, ignore):
            reasons |= dict.fromkeys(matrix.tensors, reason)
    if all(matrix.key in reasons for matrix in inventory.matrices):
        example = next((f": {matrix.name} {reasons[matrix.key]}" for matrix in inventory.matrices), "")
        raise TensorbitError(f"No layer of {inventory.model} can be pruned{example}. Change `sparsity` or `ignore`.")
    return reasons


def _why_dense(inventory: Inventory, matrix: Matrix, pattern: Pattern, ignore: Sequence[str]) -> str | None:
    for glob in ignore:
        if any(matches(glob, name) for name in (matrix.parameter, *matrix.tensors)):
            return f"matches ignore: {glob}"
    if matrix.inputs % pattern.m:
        return f"its {matrix.inputs} inputs do not divide by {pattern.m}"
    if any(inventory.tensors[name].dtype not in PACKABLE for name in matrix.tensors):
        return f"its type is not one of {', '.join(PACKABLE)}"
    return None


def _most_harmed(matrices: list[Matrix], harm: Mapping[str, float], share: float) -> list[Matrix]:
    """Fill a share of the weights greedily, by harm for each weight."""
    budget = share * sum(matrix.weights for matrix in matrices)
    chosen = []
    for matrix in sorted(matrices, key=lambda matrix: -harm.get(matrix.key, 0.0) / matrix.weights):
        if matrix.weights <= budget:
            chosen.append(matrix)
            budget -= matrix.weights
    return chosen
