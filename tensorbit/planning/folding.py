"""Where a matrix's column factors can go, for a runtime that has no place for them.

Multiplying a layer's input by the factors is the same as multiplying whatever makes that input: a norm's weight, or
the rows of the layer before. That takes a known family. Any other model gets factors of 1.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tensorbit.formats.blueprint import Blueprint, Part, blueprint_of
from tensorbit.formats.store import Store
from tensorbit.pattern import Array


class Fold(NamedTuple):
    readers: tuple[str, ...]  # matrices with one input, whose factors must be the same
    producers: tuple[str, ...]  # the tensors whose rows take the factors
    first_row: int = 0  # of those. The rows before it have another role, in a fused layer.
    repeats: int = 1  # how many of the readers' columns each row feeds: the query heads that share a value head
    head_width: int = 1

    def by_row(self, factors: Array) -> Array:
        """[heads, repeats, head_width]. The factors fold if they are the same in all repeats."""
        return factors.reshape(-1, self.repeats, self.head_width)


def find_folds(store: Store, integers: Collection[str]) -> dict[str, Fold]:
    """The fold of each of `integers` that has one. These are all the matrices that the file holds as integers."""
    blueprint = blueprint_of(store)
    folds: dict[str, Fold] = {}
    for fold in _all_folds(blueprint) if blueprint else ():
        producers = tuple(name for name in fold.producers if name in store.entries)
        # Scaling a matrix of floats would round every weight again.
        scalable = all(name in integers or len(store.entries[name].shape) == 1 for name in producers)
        if producers and scalable and all(name in integers for name in fold.readers):
            folds |= dict.fromkeys(fold.readers, fold._replace(producers=producers))
    return folds


def _all_folds(blueprint: Blueprint) -> Iterator[Fold]:
    """A head that is also the embedding has none, since no norm follows a lookup. It is then not stored."""
    shape = blueprint.shape
    yield Fold((blueprint.head,), (blueprint.final_norm.weight,))
    for block in range(shape.blocks):
        parts = blueprint.parts(block)
        yield _fold([parts["q"], parts["k"], parts["v"]], parts["attention_norm"])
        yield _fold([parts["o"]], parts["v"])._replace(repeats=shape.heads // shape.kv_heads, head_width=shape.width)
        yield _fold([parts["gate"], parts["up"]], parts["mlp_norm"])
        yield _fold([parts["down"]], parts["up"])


def _fold(readers: list[Part], producer: Part) -> Fold:
    names = tuple(dict.fromkeys(reader.weight for reader in readers))
    return Fold(names, (producer.weight, producer.bias), producer.first_row)
