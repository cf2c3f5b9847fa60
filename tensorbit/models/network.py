"""A model whose weights are in memory only while a part of it is in use."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorbit.dtypes import bits
from tensorbit.formats.store import Store, require_blocks
from tensorbit.formats.verify import require_finite
from tensorbit.matmul import linear
from tensorbit.models.attention import NARROW, WIDE
from tensorbit.models.binding import bind
from tensorbit.models.deferred import Deferred, Table
from tensorbit.models.layers import Layer, attach_layers, read_matrix, read_tensors
from tensorbit.models.modality import modality_of
from tensorbit.models.skeleton import build_skeleton, find_blocks, find_towers

Product = Callable[[Tensor], Tensor]
OUTSIDE = -1  # the part that holds embeddings, final norm and head
CPU = torch.device("cpu")


class Network:
    """transformers' own modules, filled from a store. Activations are fp32; products run in `precision`."""

    def __init__(self, store: Store, device: torch.device = CPU, precision: torch.dtype = torch.float32) -> None:
        self.store, self.device, self.precision = store, device, precision
        self.label = str(store.path)
        self.model = build_skeleton(store)
        self.modality, self.towers = modality_of(store, self.model), find_towers(self.model)
        self.prefix, self.blocks = find_blocks(self.model, self.towers, self.label)
        self.sources = bind(self.model, store.entries, self.label)
        self._require_every_block()
        if device.type != "cpu":
            self.replace_attention(WIDE if precision == torch.float32 else NARROW)
        firsts: dict[int, str] = {}
        self._tied = [
            (self.sources[name][0], original)
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if (original := firsts.setdefault(id(parameter), self.sources[name][0])) != self.sources[name][0]
        ]
        self._layers: dict[int, list[Layer]] = {part: [] for part in range(OUTSIDE, len(self.blocks))}
        matrices, apart = defaultdict[str, list[Layer]](list), tuple(f"{tower}." for tower in self.towers)
        for layer in attach_layers(self.model, self.sources, store.entries):
            if not layer.name.startswith(apart):
                self._layers[self.part_of(layer.name)].append(layer)
                matrices[layer.parameter].append(layer)
        self._others: dict[int, list[str]] = {part: [] for part in self._layers}
        for name in self.sources:
            if name not in matrices and not name.startswith(apart):
                self._others[self.part_of(name)].append(name)
        self._deferred = {name: self._defer(name, matrices.get(name, [])) for name in self.sources}
        for name, deferred in self._deferred.items():
            self._assign(*self._owner(name), deferred)
        self.ready: set[int] = set()  # the parts that are loaded
        for module in self.model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer if isinstance(buffer, Deferred) else buffer.to(device))

    def _defer(self, name: str, layers: list[Layer]) -> Deferred:
        read = partial(read_tensors, self.store, self.sources[name], self.device)
        whole = Deferred(getattr(*self._owner(name)).shape, self.device, read)
        if whole.ndim == 3:
            reads = [lambda x=x: self.matrix(x).T if x.transposed else self.matrix(x) for x in layers]
            whole.experts = [Deferred(whole.shape[1:], self.device, read) for read in reads]
        for matrix, layer in zip(whole.experts or [whole], layers, strict=False):
            matrix.apply, matrix.transposed = layer.without_bias, layer.transposed
        return whole

    def tower_weights(self) -> dict[str, int]:
        """How many each tower has. They are copied as they are."""
        counts = {x: sum(v.numel() for k, v in self._deferred.items() if k.startswith(f"{x}.")) for x in self.towers}
        return {tower: count for tower, count in counts.items() if count}

    def _require_every_block(self) -> None:
        """Some checkpoints hold further blocks, which predict later tokens and which transformers ignores."""
        first = next(names[0] for target, names in self.sources.items() if self.part_of(target) == 0)
        spare = getattr(self.model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        names = [name for name in self.store.entries if not any(re.search(pattern, name) for pattern in ignored)]
        require_blocks(names, first.partition(".0.")[0], len(self.blocks) + spare, self.label)

    def part_of(self, name: str) -> int:
        """The block that a module or parameter is in, or OUTSIDE."""
        if not name.startswith(f"{self.prefix}."):
            return OUTSIDE
        return int(name[len(self.prefix) + 1 :].partition(".")[0])

    def layers(self, part: int) -> list[Layer]:
        return self._layers[part]

    def block_layers(self) -> list[Layer]:
        return [layer for block in range(len(self.blocks)) for layer in self._layers[block]]

    def tensor_parts(self) -> dict[str, int]:
        """The part of each stored tensor. Those that the model ignores, such as saved masks, are OUTSIDE."""
        used = {name: self.part_of(target) for target, names in self.sources.items() for name in names}
        return {name: used.get(name, OUTSIDE) for name in self.store.entries}

    def vectors(self) -> dict[str, Tensor]:
        """The loaded norms and biases, by the name of the stored tensor that each one is."""
        names = [name for name, _ in self.model.named_parameters() if len(self.sources.get(name, ())) == 1]
        found = {self.sources[name][0]: getattr(*self._owner(name)) for name in names}
        return {name: x for name, x in found.items() if type(x) is Tensor and x.ndim == 1 and x.is_floating_point()}

    def matrix(self, layer: Layer) -> Tensor:
        return read_matrix(self.store, layer, self.device)

    def product(self, layer: Layer) -> Product:
        return partial(linear, weight=self.matrix(layer).to(self.precision), bias=layer.bias)

    def load(self, part: int, product: Callable[[Layer], Product] | None = None) -> None:
        for target in self._others[part]:
            value = read_tensors(self.store, self.sources[target], self.device)
            module, key = self._owner(target)
            value = value.reshape(getattr(module, key).shape)
            if isinstance(module, nn.Embedding) and key == "weight":
                self._assign(module, key, Table(value))
            else:
                self._assign(module, key, value.float() if value.is_floating_point() else value)
        for layer in self._layers[part]:
            layer.product = (product or self.product)(layer)
        self.ready.add(part)

    def unload(self, part: int) -> None:
        for target in self._others[part]:
            self._assign(*self._owner(target), self._deferred[target])
        for layer in self._layers[part]:
            layer.product = None
        self.ready.discard(part)

    @contextmanager
    def loaded(self, part: int, product: Callable[[Layer], Product] | None = None) -> Iterator[None]:
        self.load(part, product)
        try:
            yield
        finally:
            self.unload(part)

    def load_on_demand(self) -> None:
        """Make `model` callable as a whole, with each block in memory only while it runs."""
        self.load(OUTSIDE)
        for index, block in enumerate(self.blocks):
            block.register_forward_pre_hook(lambda *_, part=index: self.load(part))
            block.register_forward_hook(lambda *_, part=index: self.unload(part))

    def replace_attention(self, name: str) -> None:
        """Use a registered function in place of torch's, if the architecture allows that."""
        if self.model.config._attn_implementation in ("sdpa", NARROW, WIDE) and self.model.is_backend_compatible():
            self.model.set_attn_implementation(name)

    def require_finite(self, *parts: int) -> None:
        """Name the tensor that holds NaN or infinity, in the given parts or in any."""
        for name, part in self.tensor_parts().items():
            if part in parts or not parts:
                require_finite(self.store.read(name), self.store.entries[name].dtype, name, self.label)

    def tied_copies(self) -> list[str]:
        """Stored tensors that only repeat the one that they are tied to."""
        return [
            copy
            for copy, original in self._tied
            if np.array_equal(bits(self.store.read(copy)), bits(self.store.read(original)))
        ]

    @property
    def context(self) -> int:
        """The most positions that the model knows."""
        known = int(getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 0)
        return known if known > 0 else 1 << 20

    def _owner(self, target: str) -> tuple[nn.Module, str]:
        path, _, key = target.rpartition(".")
        return self.model.get_submodule(path), key

    @staticmethod
    def _assign(module: Any, key: str, value: Tensor | Table) -> None:
        (module._parameters if key in module._parameters else module._buffers)[key] = value
