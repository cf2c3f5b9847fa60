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
from tensorbit.formats.rope import context_of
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
UNLIMITED_CONTEXT = 1 << 20  # for a model whose config gives no limit
CPU = torch.device("cpu")


class Network:
    """transformers' own modules, filled from a store. Activations are fp32; products run in `precision`.

    A part is a block, by its index, or OUTSIDE. The weights of a part that is not loaded are Deferred.
    """

    def __init__(self, store: Store, device: torch.device = CPU, precision: torch.dtype = torch.float32) -> None:
        self.store = store
        self.device = device
        self.precision = precision
        self.label = str(store.path)
        self.model = build_skeleton(store)
        self.modality = modality_of(store, self.model)
        self.towers = find_towers(self.model)
        self.prefix, self.blocks = find_blocks(self.model, self.towers, self.label)
        self.sources = bind(self.model, store.entries, self.label)
        self.ready: set[int] = set()  # the parts that are loaded
        self._require_every_block()
        if device.type != "cpu":
            self.replace_attention(WIDE if precision == torch.float32 else NARROW)
        self.ties = dict(self._find_tied())  # each stored copy, with the tensor that it is tied to

        parts = range(OUTSIDE, len(self.blocks))
        in_tower = tuple(f"{tower}." for tower in self.towers)
        self._layers: dict[int, list[Layer]] = {part: [] for part in parts}
        layers_of: dict[str, list[Layer]] = defaultdict(list)  # by parameter
        for layer in attach_layers(self.model, self.sources, store.entries):
            if not layer.name.startswith(in_tower):
                self._layers[self.part_of(layer.name)].append(layer)
                layers_of[layer.parameter].append(layer)
        self._plain_weights: dict[int, list[str]] = {part: [] for part in parts}  # norms, biases, tables and routers
        for name in self.sources:
            if name not in layers_of and not name.startswith(in_tower):
                self._plain_weights[self.part_of(name)].append(name)

        self._deferred = {name: self._defer(name, layers_of.get(name, [])) for name in self.sources}
        for name, deferred in self._deferred.items():
            self._assign(name, deferred)
        for module in self.model.modules():
            for key, buffer in module.named_buffers(recurse=False):
                if not isinstance(buffer, Deferred):
                    setattr(module, key, buffer.to(device))

    def _find_tied(self) -> list[tuple[str, str]]:
        """Return each stored tensor that fills the same parameter as an earlier one, with that earlier one."""
        originals: dict[int, str] = {}
        tied = []
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            stored = self.sources[name][0]
            original = originals.setdefault(id(parameter), stored)
            if original != stored:
                tied.append((stored, original))
        return tied

    def _defer(self, name: str, layers: list[Layer]) -> Deferred:
        read = partial(read_tensors, self.store, self.sources[name], self.device)
        weight = Deferred(self._weight(name).shape, self.device, read)
        if weight.ndim == 3:
            weight.experts = [
                Deferred(weight.shape[1:], self.device, partial(self._read_expert, layer)) for layer in layers
            ]
        for matrix, layer in zip(weight.experts or [weight], layers, strict=False):
            matrix.apply = layer.without_bias
            matrix.transposed = layer.transposed
        return weight

    def _read_expert(self, layer: Layer) -> Tensor:
        matrix = self.matrix(layer)
        return matrix.T if layer.transposed else matrix

    def tower_weights(self) -> dict[str, int]:
        """Count the weights of each tower, which are copied as they are."""
        counts = {}
        for tower in self.towers:
            count = sum(weight.numel() for name, weight in self._deferred.items() if name.startswith(f"{tower}."))
            if count:
                counts[tower] = count
        return counts

    def tower_tensors(self) -> list[str]:
        in_tower = tuple(f"{tower}." for tower in self.towers)
        return [name for target, names in self.sources.items() if target.startswith(in_tower) for name in names]

    def _require_every_block(self) -> None:
        """Refuse a checkpoint with more blocks than its config gives."""
        first = next(names[0] for target, names in self.sources.items() if self.part_of(target) == 0)
        stored_prefix = first.partition(".0.")[0]
        # Some hold further blocks, which predict later tokens and which transformers ignores.
        extra = getattr(self.model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        names = [name for name in self.store.entries if not any(re.search(pattern, name) for pattern in ignored)]
        require_blocks(names, stored_prefix, len(self.blocks) + extra, self.label)

    def part_of(self, name: str) -> int:
        """Return the block that a module or parameter is in, or OUTSIDE."""
        if not name.startswith(f"{self.prefix}."):
            return OUTSIDE
        return int(name.removeprefix(f"{self.prefix}.").partition(".")[0])

    def layers(self, part: int) -> list[Layer]:
        return self._layers[part]

    def block_layers(self) -> list[Layer]:
        return [layer for block in range(len(self.blocks)) for layer in self._layers[block]]

    def tensor_parts(self) -> dict[str, int]:
        """Return the part of each stored tensor. Those that the model ignores, such as saved masks, are OUTSIDE."""
        used = {name: self.part_of(target) for target, names in self.sources.items() for name in names}
        return {name: used.get(name, OUTSIDE) for name in self.store.entries}

    def vectors(self) -> dict[str, Tensor]:
        """Return the loaded norms and biases, by the name of the stored tensor that each one is."""
        weights = {}
        for name, _ in self.model.named_parameters():
            if len(self.sources.get(name, ())) == 1:
                weights[self.sources[name][0]] = self._weight(name)
        return {
            name: weight
            for name, weight in weights.items()
            if type(weight) is Tensor and weight.ndim == 1 and weight.is_floating_point()
        }

    def matrix(self, layer: Layer) -> Tensor:
        return read_matrix(self.store, layer, self.device)

    def product(self, layer: Layer) -> Product:
        return partial(linear, weight=self.matrix(layer).to(self.precision), bias=layer.bias)

    def as_run(self, layer: Layer, product: Product) -> Product:
        """A subclass adds here what another runtime does around each product."""
        return product

    def load(self, part: int, product: Callable[[Layer], Product] | None = None) -> None:
        """Read a part's weights. `product` makes each layer's product, in place of the plain one."""
        for name in self._plain_weights[part]:
            value = read_tensors(self.store, self.sources[name], self.device).reshape(self._weight(name).shape)
            module, key = self._owner(name)
            if isinstance(module, nn.Embedding) and key == "weight":
                self._assign(name, Table(value))
            elif value.is_floating_point():
                self._assign(name, value.float())
            else:
                self._assign(name, value)
        product = product or self.product
        for layer in self._layers[part]:
            layer.product = self.as_run(layer, product(layer))
        self.ready.add(part)

    def unload(self, part: int) -> None:
        for name in self._plain_weights[part]:
            self._assign(name, self._deferred[name])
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
        """Return the stored tensors that only repeat the one that they are tied to."""
        return [
            copy
            for copy, original in self.ties.items()
            if np.array_equal(bits(self.store.read(copy)), bits(self.store.read(original)))
        ]

    @property
    def context(self) -> int:
        """The most positions that the model knows."""
        config = self.model.config.get_text_config()
        known = int(getattr(config, "max_position_embeddings", None) or 0)
        return context_of(getattr(config, "rope_parameters", None) or {}, known) if known > 0 else UNLIMITED_CONTEXT

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        """Return the module that holds a parameter or buffer, and its key there."""
        path, _, key = name.rpartition(".")
        return self.model.get_submodule(path), key

    def _weight(self, name: str) -> Tensor:
        module, key = self._owner(name)
        return getattr(module, key)

    def _assign(self, name: str, value: Any) -> None:
        """Set a parameter or buffer directly, since setattr would refuse a plain tensor or a Table."""
        module, key = self._owner(name)
        if key in module._parameters:
            module._parameters[key] = value
        else:
            module._buffers[key] = value
