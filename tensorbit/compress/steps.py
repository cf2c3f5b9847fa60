"""Watch one window go through a block, to learn the order in which its layers must be solved."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer, main_output, replaced

ADDITIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}


def is_same_view(one: object, other: object) -> bool:
    """Whether both are tensors, and views of the same values."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    same_storage = one.untyped_storage() is other.untyped_storage()
    return same_storage and one.storage_offset() == other.storage_offset() and one.numel() == other.numel()


class Additions(TorchFunctionMode):
    """Shows `watch` both operands of every sum of two equally large tensors, in both orders."""

    def __init__(self, watch: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ADDITIONS and len(args) == 2 and all(isinstance(item, Tensor) for item in args):
            left, right = args
            if left.numel() == right.numel():
                self.watch(left, right)
                self.watch(right, left)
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


class _Call(NamedTuple):
    layer: Layer
    inputs: Tensor
    output: Tensor


@dataclass
class _Trace:
    """What happened in one pass, in which every layer gave zeros."""

    calls: list[_Call] = field(default_factory=list)
    addends: list[Tensor] = field(default_factory=list)
    child_outputs: dict[nn.Module, Any] = field(default_factory=dict)

    def was_added(self, tensor: Tensor) -> bool:
        return any(is_same_view(tensor, addend) for addend in self.addends)

    def child_that_returned(self, tensor: Tensor) -> nn.Module | None:
        for child, output in self.child_outputs.items():
            if is_same_view(tensor, main_output(output)):
                return child
        return None


def find_steps(streamer: Streamer, block: int, hidden: Tensor) -> list[Step]:
    """The steps of a loaded block, in the order in which they run. A layer that never runs is in none."""
    trace = _trace(streamer, block, hidden)
    steps: list[Step] = []
    previous_inputs = None
    for layer, inputs, output in trace.calls:
        if any(layer in step.layers for step in steps):
            continue
        if layer.routed:
            alike = [other for other in streamer.network.layers(block) if _role(other) == _role(layer)]
            steps.append(Step(alike))
        elif is_same_view(inputs, previous_inputs) and not steps[-1].routed:
            steps[-1] = Step([*steps[-1].layers, layer])
        else:
            writes = layer.shape[0] == hidden.shape[-1] and trace.was_added(output)
            steps.append(Step([layer], writes, trace.child_that_returned(output)))
        previous_inputs = inputs
    return steps


def _trace(streamer: Streamer, block: int, hidden: Tensor) -> _Trace:
    trace = _Trace()
    children = list(streamer.network.blocks[block].children())
    products = {layer: layer.product for layer in streamer.network.layers(block)}

    def record_call(layer: Layer, inputs: Tensor) -> Tensor:
        output = inputs.new_zeros(len(inputs), layer.shape[0])
        trace.calls.append(_Call(layer, inputs, output))
        return output

    def record_child(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        trace.child_outputs[children[index]] = output
        return output

    for layer in products:
        layer.product = partial(record_call, layer)
    with replaced(children, record_child), Additions(lambda addend, _: trace.addends.append(addend)):
        streamer.call(block, hidden, slice(0, 1))
    for layer, product in products.items():
        layer.product = product
    return trace


def _role(layer: Layer) -> str:
    """Its name without the numbers of its block and its expert."""
    return re.sub(r"\.\d+\b", ".*", layer.name)
