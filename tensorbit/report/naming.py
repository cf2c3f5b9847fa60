"""Name a recipe as a user would type it."""

from collections.abc import Iterator

from tensorbit.number_formats import INT8, SOURCE_BITS
from tensorbit.provenance import Compression, Goal
from tensorbit.recipe import Recipe
from tensorbit.setting_types import TOKEN_UNITS
from tensorbit.targets import TARGETS

DEFAULT_SPARSITY = str(Recipe.sparsity)


def recipe_name(recipe: Compression) -> str:
    """Give the goal, and the settings that differ from their defaults."""
    settings = _goal_settings(recipe, recipe.goal) if recipe.goal else _plain_settings(recipe)
    return " ".join([*settings, *_other_settings(recipe)]) or f"sparsity={DEFAULT_SPARSITY}"


def _plain_settings(recipe: Compression) -> Iterator[str]:
    if recipe.sparsity != DEFAULT_SPARSITY:
        yield f"sparsity={recipe.sparsity}"
    if recipe.bits != SOURCE_BITS:
        yield f"bits={recipe.bits}"


def _goal_settings(recipe: Compression, goal: Goal) -> Iterator[str]:
    yield str(goal)
    is_implied = TARGETS[recipe.target].is_export and recipe.sparsity == "none"
    if not is_implied and (not goal.free_pattern or recipe.sparsity != DEFAULT_SPARSITY):
        yield f"sparsity={recipe.sparsity}"
        if goal.free_pattern and "keep_dense" not in str(goal):
            yield "keep_dense=auto"
    is_size = goal.max_kl is None  # which chooses the bits, unless they are given
    if not goal.free_bits and (is_size or recipe.bits != SOURCE_BITS):
        yield f"bits={recipe.bits}"


def _other_settings(recipe: Compression) -> Iterator[str]:
    if TARGETS[recipe.target].is_export:
        yield f"target={recipe.target}"
    if _has_own_table_bits(recipe):
        yield f"table_bits={recipe.table_bits}"
    if recipe.keep_dense:
        yield f"keep_dense={recipe.keep_dense:g}"
    if recipe.ignore:
        yield f"ignore={','.join(recipe.ignore)}"
    if recipe.keep_whole:
        yield f"keep_whole={','.join(recipe.keep_whole)}"
    if recipe.strategy:
        for name in ("strategy", "damping", "seed"):
            if getattr(recipe, name) != getattr(Recipe, name):
                yield f"{name}={getattr(recipe, name)}"
        if recipe.sparsity != "none" and recipe.rearrange != bool(recipe.goal):
            yield f"rearrange={str(recipe.rearrange).lower()}"
    elif recipe.sparsity != "none" or recipe.bits != SOURCE_BITS:  # a recipe that changes no layer has no method
        yield f"method={recipe.method}"
    if recipe.distill:
        yield f"distill_tokens={_token_count(recipe.distill.tokens)}"


def _has_own_table_bits(recipe: Compression) -> bool:
    if recipe.goal and recipe.goal.free_bits:
        return not recipe.goal.free_table_bits
    rounds_tables = recipe.bits != SOURCE_BITS and TARGETS[recipe.target].table_formats
    return recipe.table_bits != (INT8.bits if rounds_tables else SOURCE_BITS)


def _token_count(tokens: int) -> str:
    for unit in ("M", "k"):
        count, rest = divmod(tokens, TOKEN_UNITS[unit.lower()])
        if not rest:
            return f"{count}{unit}"
    return str(tokens)
