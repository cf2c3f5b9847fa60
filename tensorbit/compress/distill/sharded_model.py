"""A whole model on its devices, whose blocks' matrices are parameters that FSDP can shard."""

from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tensorbit.compress.distill import products
from tensorbit.compress.distill.attention import CHUNKED_ATTENTION
from tensorbit.compress.distill.process_group import ProcessGroup
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.streaming import Arguments, Streamer


class ShardedBlock(nn.Module):
    """One block. Its matrices are its only parameters, since FSDP wants them all of one type."""

    def __init__(self, streamer: Streamer, block: int, trained: Container[Layer], recompute: bool) -> None:
        super().__init__()
        network = streamer.network
        self.call = partial(streamer.call_with, block)
        self.layers = network.layers(block)
        self.recompute = recompute
        self.matrices = nn.ParameterList()
        for layer in self.layers:
            matrix = network.matrix(layer).to(network.precision, copy=True)
            self.matrices.append(nn.Parameter(matrix, requires_grad=layer in trained))
        network.load(block, lambda layer: partial(self._product, self.layers.index(layer)))

    def _product(self, index: int, inputs: Tensor) -> Tensor:
        return products.linear(inputs, self.matrices[index], self.layers[index].bias)

    def forward(self, hidden: Tensor, get_arguments: Callable[[], Arguments]) -> Tensor:
        """Run the block. Its arguments come from a function, where FSDP leaves them alone."""
        call = partial(self.call, arguments=get_arguments())
        if not torch.is_grad_enabled():
            return call(hidden)
        output = checkpoint(call, hidden, use_reentrant=False) if self.recompute else call(hidden)
        experts = [matrix for layer, matrix in zip(self.layers, self.matrices, strict=True) if layer.routed]
        if not experts:
            return output
        # Every process must have a gradient for every expert, even one that got no token there.
        return output + sum(matrix[0, 0] * 0 for matrix in experts)


class ShardedModel:
    """A student or a teacher. `example_batch` has the shape of the samples that one process takes in a step."""

    def __init__(
        self,
        network: Network,
        example_batch: Tensor,
        group: ProcessGroup,
        trained: Container[Layer] = (),
        recompute: bool = False,
    ) -> None:
        if network.device.type == "cpu":
            network.replace_attention(CHUNKED_ATTENTION)
        self.network = network
        self.streamer = Streamer(network, example_batch)
        self.blocks: list[ShardedBlock] = []
        for index in range(len(network.blocks)):
            block = ShardedBlock(self.streamer, index, trained, recompute)
            group.shard(block)
            self.blocks.append(block)
        network.load(OUTSIDE, self._head_product)

    def _head_product(self, layer: Layer) -> Product:
        """Return a product whose output is not widened to fp32, since the logits are the largest tensors of a step."""
        head = products.frozen_linear(self.network.matrix(layer).to(self.network.precision))

        def product(inputs: Tensor) -> Tensor:
            output = head(inputs.to(self.network.precision))
            return output if layer.bias is None else output + layer.bias

        return product

    def last_hidden(self, samples: Tensor) -> Tensor:
        """Return the last block's output: fp32 [samples, tokens, width]."""
        calls = self.streamer.trace(samples)
        hidden = calls[0].hidden
        precision = self.network.precision
        with torch.autocast(hidden.device.type, precision, enabled=precision != torch.float32):
            for block, call in zip(self.blocks, calls, strict=True):
                hidden = block(hidden, lambda arguments=call.arguments: arguments)
        return hidden.float()

    def head(self, samples: Tensor, hidden: Tensor) -> Tensor:
        """Return the model's outputs, such as logits, from the last block's."""
        return self.streamer.head(samples, hidden)
