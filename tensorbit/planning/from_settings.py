"""The plan for a recipe that names its pattern and its bits."""

from collections.abc import Collection, Mapping, Sequence

from tensorbit.dtypes import PACKABLE
from tensorbit.encodings import QuantizedEncoding
from tensorbit.errors import TensorbitError
from tensorbit.number_formats import SOURCE_BITS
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
    whole = kept_whole(inventory, recipe.keep_whole)
    forms = dict.fromkeys(inventory.tensors, Form())
    for matrix in inventory.matrices:
        own_pattern = None if matrix.key in reasons else pattern
        number_format = None
        if can_round(inventory, matrix.tensors, matrix.inputs, target, whole):
            number_format = target.format_of(recipe.bits, is_table=False, pruned=bool(own_pattern))
        forms |= dict.fromkeys(matrix.tensors, Form(own_pattern, number_format))
    for table in inventory.tables:
        if can_round(inventory, [table], inventory.tensors[table].shape[-1], target, whole):
            forms[table] = Form(None, target.format_of(recipe.table_bits, is_table=True))
    return Plan(tensors=forms, tables=inventory.tables, dense_reasons=reasons)


def dense_reasons(inventory: Inventory, recipe: Compression, harm: Mapping[str, float]) -> dict[str, str]:
    """The tensors of the matrices that the settings leave unpruned, each with the reason."""
    reasons = unprunable(inventory, parse_sparsity(recipe.sparsity), recipe.ignore, recipe.keep_whole)
    prunable = [matrix for matrix in inventory.matrices if matrix.key not in reasons]
    for matrix in _most_harmed(prunable, harm, recipe.keep_dense):
        reasons |= dict.fromkeys(matrix.tensors, "keep_dense: among the most harmed")
    return reasons


def kept_whole(inventory: Inventory, globs: Sequence[str]) -> set[str]:
    """The tensors that `keep_whole` names, or that a base lacks. They are neither pruned nor quantized."""
    require_matches(globs, [*inventory.tensors, *inventory.parameters], "keep_whole")

    def is_named(*names: str) -> bool:
        return any(matches(glob, name) for glob in globs for name in names)

    whole = inventory.not_in_base
    for matrix in inventory.matrices:
        if is_named(matrix.parameter, *matrix.tensors):
            whole.update(matrix.tensors)
    for parameter, table in inventory.table_parameters.items():
        if is_named(parameter, table):
            whole.update(inventory.sharing_weights(table))
    return whole


def ignore_warnings(recipe: Compression) -> list[str]:
    """Other tools' `ignore` keeps a layer from quantization too, so users expect that of ours."""
    rounds = recipe.bits < SOURCE_BITS or (recipe.goal is not None and recipe.goal.free_bits)
    globs = ",".join(glob for glob in recipe.ignore if glob not in recipe.keep_whole)
    if not (rounds and globs):
        return []
    return [f"ignore={globs} keeps layers from pruning, and they are still quantized. keep_whole={globs} stops both."]


def can_round(
    inventory: Inventory, tensors: Sequence[str], columns: int, target: Target, whole: Collection[str]
) -> bool:
    """`columns` counts their inputs, which a transposed tensor has first."""
    if columns % target.column_multiple or any(name in whole for name in tensors):
        return False
    return all(QuantizedEncoding.suits(inventory.tensors[name].entry) for name in tensors)


def unprunable(
    inventory: Inventory, pattern: Pattern | None, ignore: Sequence[str], keep_whole: Sequence[str]
) -> dict[str, str]:
    """The tensors of the matrices that cannot take the pattern, each with the reason. Refuses if none can."""
    require_matches(ignore, [*inventory.tensors, *inventory.parameters])
    whole = kept_whole(inventory, keep_whole)
    if pattern is None:
        return {}
    unplaced = inventory.not_in_base
    reasons: dict[str, str] = {}
    for matrix in inventory.matrices:
        if matrix.key in whole:
            reasons |= dict.fromkeys(
                matrix.tensors, "is not in gguf_base" if matrix.key in unplaced else "matches keep_whole"
            )
        elif reason := _why_dense(inventory, matrix, pattern, ignore):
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
