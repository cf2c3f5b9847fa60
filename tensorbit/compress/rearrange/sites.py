"""Find the places in a block where one layer reads what others write, with nothing between that minds the basis.

They are found by shapes and names, which can mislead. So each change is checked before it is used.
"""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from tensorbit.compress.steps import Step
from tensorbit.models.layers import Layer

ATTENTION_NAME = re.compile(r"attn|attention")
VALUE_NAME = re.compile(r"v|value|v_proj|v_lin|wv")


@dataclass(frozen=True)
class ValueHeads:
    """Attention averages each head's values over tokens, so it commutes with any linear map within a head."""

    writer: Layer  # its last rows give the values. It may hold the queries and keys before them.
    reader: Layer  # the output projection
    heads: int  # of values. Several query heads may share one.
    width: int  # of a head

    @property
    def writers(self) -> tuple[Layer, ...]:
        return (self.writer,)

    @property
    def rows(self) -> slice:
        return slice(self.writer.shape[0] - self.heads * self.width, None)


@dataclass(frozen=True)
class Neurons:
    """An MLP treats each neuron alike, so their order is free."""

    writers: tuple[Layer, ...]  # each has a row for every neuron, or two runs of them where gate and up are fused
    reader: Layer


Site = ValueHeads | Neurons


def find_sites(steps: list[Step], config: Any) -> list[Site]:
    """`config` is transformers' own, of the text model. Experts have no site."""
    sites: list[Site | None] = []
    for before, after in itertools.pairwise(steps):
        if before.routed or after.routed or before.writes or len(after.layers) != 1:
            continue
        (reader,) = after.layers
        writers_attend = any(ATTENTION_NAME.search(layer.name) for layer in before.layers)
        if writers_attend and ATTENTION_NAME.search(reader.name):
            sites.append(_value_heads(before.layers, reader, config))
        elif not writers_attend and all(layer.shape[0] % reader.shape[1] == 0 for layer in before.layers):
            sites.append(Neurons(tuple(before.layers), reader))
    return [site for site in sites if site]


def _value_heads(projections: list[Layer], reader: Layer, config: Any) -> ValueHeads | None:
    sizes = config.to_dict()  # some attributes differ from block to block, and refuse to be read
    query_heads = sizes.get(config.attribute_map.get("num_attention_heads", "num_attention_heads"))
    if type(query_heads) is not int:
        return None
    width, rest = divmod(reader.shape[1], query_heads)
    named = [layer for layer in projections if VALUE_NAME.fullmatch(layer.name.rpartition(".")[2])]
    if rest:
        return None
    if named:
        writer = named[0]
        heads = writer.shape[0] // width
    elif len(projections) == 1:
        writer = projections[0]
        heads = sizes.get("num_key_value_heads") or query_heads
    else:
        return None
    if not heads or query_heads % heads or heads * width > writer.shape[0]:
        return None
    return ValueHeads(writer, reader, heads, width)
