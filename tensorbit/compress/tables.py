"""Round an embedding or a head so that the logits change least."""

import torch
from torch import Tensor

from tensorbit.compress import solvers
from tensorbit.compress.levels import Quantized
from tensorbit.compress.passes import Moments
from tensorbit.compress.quantize import column_factors, quantize
from tensorbit.models.layers import Layer, read_tensors
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.streaming import Streamer
from tensorbit.number_formats import NumberFormat

DAMPING = 1.0  # high, since a tied table is also read as an embedding, where every column counts alike
CHUNK = 1 << 22  # weights that are solved at once
FACTOR_ROWS = 8192  # spread over the table, which give its columns' sizes


def read_table(network: Network, name: str) -> Tensor:
    return read_tensors(network.store, [name], network.device).reshape(network.store.entries[name].matrix)


def head_layer(network: Network) -> Layer | None:
    """The layer that gives a language model's logits."""
    head = network.model.get_output_embeddings() if network.modality.causal else None
    return next((layer for layer in network.layers(OUTSIDE) if layer.module is head), None)


def head_gram(streamer: Streamer, head: Layer, final: Tensor) -> Tensor:
    """X'X of the head's inputs, from the last block's output."""
    network = streamer.network
    moments = Moments(head.shape[1], network.device)

    def gather(inputs: Tensor) -> Tensor:
        moments.add(inputs)
        return inputs.new_zeros(1, 1).expand(len(inputs), head.shape[0])

    def product(layer: Layer) -> Product:
        return gather if layer is head else network.product(layer)

    with network.loaded(OUTSIDE, product):
        for window, states in enumerate(final):
            streamer.logits(window, states)
    return moments.gram()


def solve_table(table: Tensor, gram: Tensor | None, number_format: NumberFormat, has_factors: bool = True) -> Quantized:
    """`gram` is that of the head's inputs, or None for a table that is only an embedding."""
    if gram is None:
        gram = torch.eye(table.shape[1], device=table.device)
    input_sizes = solvers.input_sizes(gram)
    hessian = solvers.damped_hessian(gram, input_sizes, DAMPING)
    factors = torch.ones_like(input_sizes)
    if has_factors:
        sample = table[:: max(1, len(table) // FACTOR_ROWS)].float()
        factors = column_factors(sample, torch.ones_like(sample, dtype=torch.bool), input_sizes, number_format)
    parts = []
    for rows in table.split(max(1, CHUNK // table.shape[1])):
        kept = torch.ones_like(rows, dtype=torch.bool)
        parts.append(quantize(rows.float(), kept, hessian, input_sizes, factors, number_format))
    levels = torch.cat([part.levels for part in parts])
    return Quantized(number_format, levels, torch.cat([part.scales for part in parts]), parts[0].factors)
