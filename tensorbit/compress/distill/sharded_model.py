"""A whole model on its devices, whose blocks' matrices are parameters that FSDP can shard."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tensorbit.compress.distill import products
from tensorbit.compress.distill.attention import STRIPS
from tensorbit.compress.distill.process_group import Team
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.streaming import Arguments, Streamer


class Unit(nn.Module):
    """One block. Its matrices are the only parameters, so they have one type."""

    def __init__(self, streamer: Streamer, block: int, trained: Callable[[Layer], bool], recompute: bool) -> None:
        super().__init__()
        network, self.call = streamer.network, partial(streamer.call_with, block)
        self.layers, self.recompute = network.layers(block), recompute
        self.matrices = nn.ParameterList(
            nn.Parameter(network.matrix(x).to(network.precision, copy=True), trained(x)) for x in self.layers
        )
        network.load(block, lambda layer: partial(self._product, self.layers.index(layer)))

    def _product(self, index: int, inputs: Tensor) -> Tensor:
        return products.linear(inputs, self.matrices[index], self.layers[index].bias)

    def forward(self, hidden: Tensor, arguments: Callable[[], Arguments]) -> Tensor:
        """`arguments` come from a function, where FSDP leaves them alone."""
        call = partial(self.call, arguments=arguments())
        if not torch.is_grad_enabled():
            return call(hidden)
        out = checkpoint(call, hidden, use_reentrant=False) if self.recompute else call(hidden)
        # Every process must have a gradient for every expert, even one that got no token there.
        unused = [matrix[0, 0] * 0 for layer, matrix in zip(self.layers, self.matrices, strict=True) if layer.routed]
        return out + sum(unused) if unused else out


class Resident:
    """`sample` has the shape of the windows that one process takes in a step."""

    def __init__(
        self, network: Network, sample: Tensor, team: Team, trained: Callable[[Layer], bool], recompute: bool = False
    ) -> None:
        if network.device.type == "cpu":
            network.replace_attention(STRIPS)
        self.network, self.streamer, self.units = network, Streamer(network, sample), list[Unit]()
        for block in range(len(network.blocks)):
            self.units.append(Unit(self.streamer, block, trained, recompute))
            team.shard(self.units[-1])
        network.load(OUTSIDE, self._head_product)

    def _head_product(self, layer: Layer) -> Product:
        """Its output stays narrow, since the logits are the largest tensors of a step."""
        head = products.frozen(self.network.matrix(layer).to(self.network.precision))

        def product(inputs: Tensor) -> Tensor:
            out = head(inputs.to(self.network.precision))
            return out if layer.bias is None else out + layer.bias

        return product

    def final(self, windows: Tensor) -> Tensor:
        """The last block's output."""
        calls, precision = self.streamer.trace(windows), self.network.precision
        hidden = calls[0][0]
        with torch.autocast(hidden.device.type, precision, enabled=precision != torch.float32):
            for unit, (_, arguments) in zip(self.units, calls, strict=True):
                hidden = unit(hidden, lambda given=arguments: given)
        return hidden.float()
