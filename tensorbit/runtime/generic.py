"""Any architecture, and any device: transformers' forward pass with products from packed weights."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.cpu import program
from tensorbit.dtypes import PACKABLE, to_numpy
from tensorbit.formats.store import Store
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.reading import read_packed
from tensorbit.pattern import TILE, Packed


class GenericEngine:
    def __init__(self, store: Store, device: torch.device, threads: int) -> None:
        store.keep_mapped()
        self.network, self.threads = Network(store, device), threads
        self._packed: dict[str, Packed] = {}
        for part in range(OUTSIDE, len(self.network.blocks)):
            self.network.load(part, self._product)
        self.context = self.network.context
        self.vocabulary = getattr(self.network.model.config.get_text_config(), "vocab_size", 0)
        self.start(0)

    def _product(self, layer: Layer) -> Product:
        entry = self.network.store.entries[layer.sources[0]]
        if not entry.packable:
            pieces = [partial(self._dense, self.network.matrix(layer), entry.dtype)]
        else:
            pieces = [partial(self._sparse, *self._rows(name, layer)) for name in layer.sources]

        def product(inputs: Tensor) -> Tensor:
            outputs = [piece(inputs.contiguous()) for piece in pieces]
            out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
            return out if layer.bias is None else out + layer.bias

        return product

    def _rows(self, name: str, layer: Layer) -> tuple[Packed, int]:
        """The tiles that hold a layer's rows, and how many rows of another expert come first in them."""
        if name not in self._packed:
            self._packed[name] = read_packed(self.network.store, name, self.network.device)
        if layer.slot is None:
            return self._packed[name], 0
        first = layer.slot * layer.shape[0]
        return self._packed[name].tiles(first, first + layer.shape[0]), first % TILE

    def _sparse(self, packed: Packed, skip: int, inputs: Tensor) -> Tensor:
        return kernels.multiply(inputs, packed, self.threads)[:, skip:].contiguous()

    def _dense(self, weight: Tensor, dtype: str, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or dtype not in PACKABLE:  # widened in pieces, so never whole
            return torch.cat([linear(inputs, rows.float()) for rows in weight.split(8192)], 1)
        out = inputs.new_empty(len(inputs), len(weight))
        program.multiply(inputs.numpy(), (to_numpy(weight), dtype), out.numpy(), self.threads)
        return out

    def start(self, capacity: int) -> None:
        self._decoder = self.network.decoder()

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        return self._decoder(torch.tensor([list(tokens)], device=self.network.device))[0].cpu().numpy()

    @torch.no_grad()
    def classify(self, pixels: Tensor) -> np.ndarray:
        return self.network.model(pixels[None].to(self.network.device)).logits[0].cpu().numpy()
