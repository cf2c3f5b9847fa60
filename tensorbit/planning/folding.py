"""Where a matrix's column factors can go, for a runtime that has no place for them.

Multiplying a layer's input by the factors is the same as multiplying whatever makes that input: a norm's weight, or
the rows of the layer before. Only the Llama family is known here. Any other model gets factors of 1.
"""

from collections.abc import Collection
from typing import NamedTuple

from tensorbit.formats.llama import DEFAULTS, HEAD, Shape
from tensorbit.formats.store import Store
from tensorbit.pattern import Array


class Fold(NamedTuple):
    readers: tuple[str, ...]  # matrices with one input, whose factors must be the same
    producers: tuple[str, ...]  # the tensors whose rows take the factors
    repeats: int = 1  # how many of the readers' columns each row feeds: the query heads that share a value head
    head_width: int = 1

    def by_row(self, factors: Array) -> Array:
        """[heads, repeats, head_width]. The factors fold if they are the same in all repeats."""
        return factors.reshape(-1, self.repeats, self.head_width)


def find_folds(store: Store, integers: Collection[str]) -> dict[str, Fold]:
    """The fold of each of `integers` that has one. These are all the matrices that the file holds as integers."""
    config = store.json("config.json")
    if config.get("model_type") not in DEFAULTS:
        return {}
    folds: dict[str, Fold] = {}
    for fold in _llama_folds(Shape.of(DEFAULTS[config["model_type"]] | config)):
        producers = tuple(name for name in fold.producers if name in store.entries)
        # Scaling a matrix of floats would round every weight again.
        scalable = all(name in integers or len(store.entries[name].shape) == 1 for name in producers)
        if producers and scalable and all(name in integers for name in fold.readers):
            folds |= dict.fromkeys(fold.readers, fold._replace(producers=producers))
    return folds


def _llama_folds(shape: Shape) -> list[Fold]:
    """A head that is also the embedding has none, since no norm follows a lookup. It is then not stored as HEAD."""
    folds = [Fold((HEAD,), ("model.norm.weight",))]
    for block in range(shape.blocks):
        layer = f"model.layers.{block}"
        attention = f"{layer}.self_attn"
        mlp = f"{layer}.mlp"
        folds += [
            Fold(tuple(f"{attention}.{name}_proj.weight" for name in "qkv"), (f"{layer}.input_layernorm.weight",)),
            Fold(
                (f"{attention}.o_proj.weight",),
                (f"{attention}.v_proj.weight", f"{attention}.v_proj.bias"),
                repeats=shape.heads // shape.kv_heads,
                head_width=shape.width,
            ),
            Fold((f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"), (f"{layer}.post_attention_layernorm.weight",)),
            Fold((f"{mlp}.down_proj.weight",), (f"{mlp}.up_proj.weight", f"{mlp}.up_proj.bias")),
        ]
    return folds
