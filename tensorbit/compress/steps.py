"""Watch one window go through a block, to learn the order in which its layers must be solved."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer, first, replaced

ADDITIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}


def same(a: Any, b: Any) -> bool:
    """Whether two tensors are views of the same values."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return a.untyped_storage() is b.untyped_storage() and (a.storage_offset(), a.numel()) == (
        b.storage_offset(),
        b.numel(),
    )


class Additions(TorchFunctionMode):
    """Shows `watch` both operands of every sum of two equally large tensors, in both orders."""

    def __init__(self, watch: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ADDITIONS and len(args) == 2 and all(isinstance(item, Tensor) for item in args):
            a, b = args
            if a.numel() == b.numel():
                self.watch(a, b)
                self.watch(b, a)
        return func(*args, **(kwargs or {}))


@dataclass
class Step:
    """Layers that are solved from one pass: they share an input, or are the same layer of each expert."""

    layers: list[Layer]
    writes: bool = False  # its output is added to the residual stream
    closes: nn.Module | None = None  # the block's child whose output it is

    @property
    def routed(self) -> bool:
        return self.layers[0].routed


def find_steps(streamer: Streamer, block: int, hidden: Tensor) -> list[Step]:
    """The steps of a loaded block, in execution order. A layer that never runs is in none."""
    layers = streamer.network.layers(block)
    children = list(streamer.network.blocks[block].children())
    calls: list[tuple[Layer, Tensor, Tensor]] = []
    added: list[Tensor] = []
    returned: dict[nn.Module, Any] = {}

    def record(layer: Layer, inputs: Tensor) -> Tensor:
        calls.append((layer, inputs, inputs.new_zeros(len(inputs), layer.shape[0])))
        return calls[-1][2]

    def child(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        returned[children[index]] = output = forward(*args, **kwargs)
        return output

    products = [layer.product for layer in layers]
    for layer in layers:
        layer.product = partial(record, layer)
    with replaced(children, child), Additions(lambda a, _: added.append(a)):
        streamer.call(block, hidden, slice(0, 1))
    for layer, product in zip(layers, products, strict=True):
        layer.product = product

    steps: list[Step] = []
    previous = None
    for layer, inputs, output in calls:
        if any(layer in step.layers for step in steps):
            continue
        if layer.routed:
            steps.append(Step([other for other in layers if _role(other) == _role(layer)]))
        elif same(inputs, previous) and not steps[-1].routed:
            steps[-1] = Step([*steps[-1].layers, layer])
        else:
            writes = layer.shape[0] == hidden.shape[-1] and any(same(output, operand) for operand in added)
            closes = next((module for module, value in returned.items() if same(output, first(value))), None)
            steps.append(Step([layer], writes, closes))
        previous = inputs
    return steps


def _role(layer: Layer) -> str:
    return re.sub(r"\.\d+\b", ".*", layer.name)
