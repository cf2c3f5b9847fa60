"""The linear maps of a block, each with one replaceable function through which its products pass."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tensorbit.encodings import Entry


@dataclass(eq=False)
class Layer:
    """An nn.Linear, a Conv1D, or one expert's slice of a fused tensor."""

    name: str
    parameter: str
    shape: tuple[int, int]  # outputs, inputs
    sources: tuple[str, ...]  # the checkpoint tensors that hold its rows
    module: Any
    transposed: bool = False
    slot: int | None = None  # its index in a source that holds all the experts
    product: Callable[[Tensor], Tensor] | None = None  # [tokens, inputs] -> [tokens, outputs], bias and all

    @property
    def routed(self) -> bool:
        """Whether it sees only the tokens that a router sends to it."""
        return "experts" in self.name.split(".")

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, "bias", None)

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    def __call__(self, inputs: Tensor) -> Tensor:
        assert self.product is not None, f"{self.name} is not loaded"
        return self.product(inputs.reshape(-1, self.shape[1])).view(*inputs.shape[:-1], self.shape[0])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        """Stand in for a weight in `F.linear(x, experts.weight[e])`."""
        if func is not torch.nn.functional.linear:
            return NotImplemented
        (inputs, layer), bias = args[:2], args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        return layer(inputs) if bias is None else layer(inputs) + bias


def attach_layers(
    model: nn.Module, sources: Mapping[str, tuple[str, ...]], entries: Mapping[str, Entry]
) -> Iterator[Layer]:
    """Route every linear map of `model` through a Layer."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        transposed = type(module).__name__ == "Conv1D"
        parent, _, leaf = name.rpartition(".")
        if isinstance(module, nn.Linear) or transposed:
            weight: Any = module.weight
            shape = tuple(weight.shape[::-1] if transposed else weight.shape)
            if "router" in name or (hasattr(modules[parent], "experts") and leaf.endswith("gate")):
                continue  # a router stays an ordinary dense module
            layer = Layer(name, f"{name}.weight", shape, sources[f"{name}.weight"], module, transposed)
            module.forward = layer
            yield layer
        elif leaf == "experts":
            for key, weight in list(module.named_parameters(recurse=False)):
                if weight.ndim == 3:
                    layers = list(_experts(f"{name}.{key}", weight.shape, sources[f"{name}.{key}"], entries))
                    delattr(module, key)
                    setattr(module, key, layers)
                    yield from layers


def _experts(
    parameter: str, shape: torch.Size, names: tuple[str, ...], entries: Mapping[str, Entry]
) -> Iterator[Layer]:
    fused = len(entries[names[0]].shape) == 3
    each = len(names) // shape[0]
    for expert in range(shape[0]):
        own = names if fused else names[expert * each : (expert + 1) * each]
        yield Layer(f"{parameter}.{expert}", parameter, (shape[1], shape[2]), own, None, slot=expert if fused else None)
