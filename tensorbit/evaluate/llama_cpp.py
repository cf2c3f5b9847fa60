"""Compute what llama.cpp does on a CPU with a model that was made for it: it rounds each layer's inputs to 8 bits."""

import torch
from torch import Tensor

from tensorbit.encodings import QuantizedEncoding
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network, Product
from tensorbit.scale_schemes import SUPERBLOCK

LARGEST_INPUT = 127


class LlamaCppNetwork(Network):
    def product(self, layer: Layer) -> Product:
        multiply = super().product(layer)
        encoded = self.store.encoded(layer.sources[0])
        if not isinstance(encoded, QuantizedEncoding):
            return multiply
        first_row = encoded.quantized(0, 1)
        number_format = first_row.number_format
        shared_inputs = SUPERBLOCK if number_format.has_superblocks else number_format.group_size
        factors = torch.tensor(first_row.factors, device=self.device)  # which the file has folded into the inputs
        return lambda inputs: multiply(_rounded(inputs * factors, shared_inputs) / factors)


def _rounded(inputs: Tensor, shared_inputs: int) -> Tensor:
    """So many neighbouring inputs share a scale."""
    groups = inputs.unflatten(1, (-1, shared_inputs))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST_INPUT
    return ((groups / scales).round() * scales).flatten(1)
