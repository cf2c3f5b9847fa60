"""Any architecture, and any device: transformers' forward pass with products from packed weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tensorbit.encodings import Dense, Encoded, Entry
from tensorbit.formats.store import Store
from tensorbit.models.decoder import Decoder
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product


class GenericEngine:
    def __init__(self, store: Store, device: torch.device, threads: int) -> None:
        store.keep_mapped()
        self.network, self.threads = Network(store, device), threads
        self._encoded: dict[str, Encoded] = {}
        for part in range(OUTSIDE, len(self.network.blocks)):
            self.network.load(part, self._product)
        self.context = self.network.context
        self.vocabulary = getattr(self.network.model.config.get_text_config(), "vocab_size", 0)
        self.start(0)

    def _product(self, layer: Layer) -> Product:
        pieces = [self._piece(name, layer) for name in layer.sources]

        def product(inputs: Tensor) -> Tensor:
            outputs = [piece(inputs.contiguous()) for piece in pieces]
            out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
            return out if layer.bias is None else out + layer.bias

        return product

    def _piece(self, name: str, layer: Layer) -> Product:
        """The product with the rows that one stored tensor gives a layer."""
        store = self.network.store
        if layer.transposed and not store.entries[name].transposed:  # stored as its source has it: by columns
            entry = Entry(layer.shape, store.entries[name].dtype)
            self._encoded[name] = Dense.encode(entry, self.network.matrix(layer))
        elif name not in self._encoded:
            self._encoded[name] = store.encoded(name).to(self.network.device)
        rows = layer.shape[0] // len(layer.sources)
        first = (layer.slot or 0) * rows
        return self._encoded[name].product(first, first + rows, self.threads)

    def start(self, capacity: int) -> None:
        self._decoder = Decoder(self.network)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        return self._decoder(torch.tensor([list(tokens)]))[0].cpu().numpy()

    @torch.no_grad()
    def classify(self, pixels: Tensor) -> np.ndarray:
        return self.network.model(pixels[None].to(self.network.device)).logits[0].cpu().numpy()
