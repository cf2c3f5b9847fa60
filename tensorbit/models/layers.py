"""The linear maps of a block, and reading their weights. Each has one replaceable function for its products."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tensorbit.dtypes import to_torch
from tensorbit.encodings import Entry
from tensorbit.formats.store import Store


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
        return self.product(inputs.reshape(-1, self.shape[1])).reshape(*inputs.shape[:-1], self.shape[0])

    def without_bias(self, inputs: Tensor) -> Tensor:
        return self(inputs) if self.bias is None else self(inputs) - self.bias


def _is_linear(module: nn.Module) -> bool:
    """Return whether a module computes x @ weight.T. Some subclasses of nn.Linear do not, which a trial shows."""
    if not isinstance(module, nn.Linear):
        return False
    if type(module).forward is nn.Linear.forward:
        return True
    random = torch.Generator().manual_seed(0)
    weight = torch.rand(module.weight.shape, generator=random)
    inputs = torch.rand(2, module.in_features, generator=random)
    parameters = {"weight": weight}
    if module.bias is not None:
        parameters["bias"] = torch.zeros(len(weight))
    try:
        return torch.allclose(torch.func.functional_call(module, parameters, inputs), inputs @ weight.T, rtol=1e-3)
    except (RuntimeError, TypeError, ValueError):
        return False


def attach_layers(model: Any, sources: Mapping[str, tuple[str, ...]], entries: Mapping[str, Entry]) -> Iterator[Layer]:
    """Route every linear map of `model` through a Layer."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        is_conv1d = type(module).__name__ == "Conv1D"  # GPT-2's linear layer, of [inputs, outputs]
        parent, _, leaf = name.rpartition(".")
        if is_conv1d or _is_linear(module):
            is_router = "router" in name or (hasattr(modules[parent], "experts") and leaf.endswith("gate"))
            if is_router:
                continue  # it stays an ordinary dense module
            rows, columns = module.weight.shape
            shape = (columns, rows) if is_conv1d else (rows, columns)
            layer = Layer(name, f"{name}.weight", shape, sources[f"{name}.weight"], module, transposed=is_conv1d)
            module.forward = layer
            yield layer
        elif leaf == "experts":
            parameters = module.named_parameters(recurse=False)
            shapes = {f"{name}.{key}": weight.shape for key, weight in parameters if weight.ndim == 3}
            transposed = _has_inputs_first(module, list(shapes.values()), model.config.get_text_config().hidden_size)
            for parameter, size in shapes.items():
                yield from _expert_layers(parameter, size, transposed, sources[parameter], entries)


def _has_inputs_first(experts: nn.Module, shapes: list[torch.Size], hidden_size: int) -> bool:
    """Return whether fused experts are [experts, inputs, outputs], and not the reverse."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    if not shapes:
        return False
    _, rows, columns = shapes[-1]  # the last matrix writes the hidden state
    return columns == hidden_size and rows != hidden_size


def _expert_layers(
    parameter: str, size: torch.Size, transposed: bool, names: tuple[str, ...], entries: Mapping[str, Entry]
) -> Iterator[Layer]:
    experts, rows, columns = size
    shape = (columns, rows) if transposed else (rows, columns)
    stored_fused = len(entries[names[0]].shape) == 3
    per_expert = len(names) // experts
    for expert in range(experts):
        name = f"{parameter}.{expert}"
        if stored_fused:
            yield Layer(name, parameter, shape, names, None, transposed, slot=expert)
        else:
            sources = names[expert * per_expert : (expert + 1) * per_expert]
            yield Layer(name, parameter, shape, sources, None, transposed)


def _read(store: Store, name: str, device: torch.device) -> Tensor:
    """Move a tensor to the device and decode it there, since the encoded form is smaller."""
    return to_torch(store.encoded(name).to(device).decode(), store.entries[name].dtype).to(device)


def read_tensors(store: Store, names: Sequence[str], device: torch.device) -> Tensor:
    """Read the tensors' rows, one after another."""
    pieces = [_read(store, name, device) for name in names]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def read_matrix(store: Store, layer: Layer, device: torch.device) -> Tensor:
    """Read a layer's weight as [outputs, inputs], in the stored type."""
    if layer.slot is not None:
        name = layer.sources[0]
        weight = to_torch(store.rows(name, layer.slot, layer.slot + 1)[0], store.entries[name].dtype).to(device)
    else:
        weight = read_tensors(store, layer.sources, device)
    return weight.T.contiguous() if layer.transposed else weight
