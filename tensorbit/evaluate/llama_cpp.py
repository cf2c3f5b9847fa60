"""Compute what llama.cpp does on a CPU with a model that was made for it: it rounds each layer's inputs to 8 bits."""

import torch
from torch import Tensor

from tensorbit.encodings import QuantizedEncoding
from tensorbit.formats.gguf.file import GgufWeights
from tensorbit.formats.store import Store
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network, Product
from tensorbit.scale_schemes import SUPERBLOCK

LARGEST_INPUT = 127
PLAIN_BLOCK = 32  # inputs that share a scale, for a type without superblocks


def is_for_llama_cpp(store: Store) -> bool:
    return isinstance(store, GgufWeights) or store.has_superblocks


class LlamaCppNetwork(Network):
    """Of a GGUF file, or of a container with llama.cpp's types."""

    def as_run(self, layer: Layer, product: Product) -> Product:
        name = layer.sources[0]
        if isinstance(self.store, GgufWeights):
            block_size = self.store.block_size(name)
            return product if block_size == 1 else lambda inputs: product(_rounded(inputs, block_size == SUPERBLOCK))
        encoded = self.store.encoded(name)
        if not isinstance(encoded, QuantizedEncoding):
            return product
        first_row = encoded.quantized(0, 1)
        factors = torch.tensor(first_row.factors, device=self.device)  # which the file has folded into the inputs
        return lambda inputs: product(_rounded(inputs * factors, first_row.number_format.has_superblocks) / factors)


def _rounded(inputs: Tensor, has_superblocks: bool) -> Tensor:
    groups = inputs.unflatten(1, (-1, SUPERBLOCK if has_superblocks else PLAIN_BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / LARGEST_INPUT
    return (groups / scales).round_().mul_(scales).flatten(1)
