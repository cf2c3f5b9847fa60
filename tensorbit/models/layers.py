"""The linear maps of a block, and reading their weights. Each has one replaceable function for its products."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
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
    """Some subclasses of nn.Linear compute something else, such as a product in groups. A trial tells."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    random = torch.Generator().manual_seed(0)
    weight, inputs = (torch.rand(size, generator=random) for size in (module.weight.shape, (2, module.in_features)))
    given = {"weight": weight} | ({} if module.bias is None else {"bias": torch.zeros(len(weight))})
    with suppress(RuntimeError, TypeError, ValueError):
        return torch.allclose(torch.func.functional_call(module, given, inputs), inputs @ weight.T, rtol=1e-3)
    return False


def attach_layers(model: Any, sources: Mapping[str, tuple[str, ...]], entries: Mapping[str, Entry]) -> Iterator[Layer]:
    """Route every linear map of `model` through a Layer."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        transposed = type(module).__name__ == "Conv1D"
        parent, _, leaf = name.rpartition(".")
        if transposed or _is_linear(module):
            weight: Any = module.weight
            shape = tuple(weight.shape[::-1] if transposed else weight.shape)
            if "router" in name or (hasattr(modules[parent], "experts") and leaf.endswith("gate")):
                continue  # a router stays an ordinary dense module
            layer = Layer(name, f"{name}.weight", shape, sources[f"{name}.weight"], module, transposed)
            module.forward = layer
            yield layer
        elif leaf == "experts":
            fused = {f"{name}.{key}": x.shape for key, x in module.named_parameters(recurse=False) if x.ndim == 3}
            # The last matrix writes the hidden state, so its shape tells [experts, inputs, outputs] from the reverse.
            width, last = model.config.get_text_config().hidden_size, [None, *fused.values()][-1]
            transposed = getattr(module, "is_transposed", last is not None and last[1] != last[2] == width)
            for parameter, size in fused.items():
                yield from _experts(parameter, size, transposed, sources[parameter], entries)


def _experts(
    parameter: str, size: torch.Size, transposed: bool, names: tuple[str, ...], entries: Mapping[str, Entry]
) -> Iterator[Layer]:
    fused, each = len(entries[names[0]].shape) == 3, len(names) // size[0]
    shape = (size[2], size[1]) if transposed else (size[1], size[2])
    for expert in range(size[0]):
        own = names if fused else names[expert * each : (expert + 1) * each]
        yield Layer(f"{parameter}.{expert}", parameter, shape, own, None, transposed, expert if fused else None)


def _read(store: Store, name: str, device: torch.device) -> Tensor:
    """Moved first and expanded there, since the encoded form is smaller."""
    return to_torch(store.encoded(name).to(device).decode(), store.entries[name].dtype)


def read_tensors(store: Store, names: Sequence[str], device: torch.device) -> Tensor:
    """The tensors' rows, one after another."""
    pieces = [_read(store, name, device) for name in names]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def read_matrix(store: Store, layer: Layer, device: torch.device) -> Tensor:
    """[outputs, inputs], in the stored type."""
    if layer.slot is not None:
        name = layer.sources[0]
        weight = to_torch(store.rows(name, layer.slot, layer.slot + 1)[0], store.entries[name].dtype).to(device)
    else:
        weight = read_tensors(store, layer.sources, device)
    return weight.T.contiguous() if layer.transposed else weight
