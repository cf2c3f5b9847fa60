"""Tell the few tokens that attention rests on from the ordinary ones.

A text's first token, and about one in a hundred others, have inputs of thousands at a few layers. A later block must
cancel what an earlier one wrote for them, so small errors there do great harm.
"""

from enum import IntEnum

import torch
from torch import Tensor

from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer

LOUD = 30  # times the median token's energy


class Kind(IntEnum):
    ORDINARY = 0
    FIRST = 1
    LOUD = 2


def token_kinds(streamer: Streamer, batch: slice, layer: Layer, inputs: Tensor) -> Tensor:
    """The Kind of each row of a layer's `inputs`, which hold no padding. An expert's have no known positions."""
    energy = torch.linalg.vector_norm(inputs, dim=1).square()
    kinds = torch.where(energy > LOUD * energy.median(), Kind.LOUD, Kind.ORDINARY)
    positions = torch.arange(streamer.length(batch), device=inputs.device).repeat(batch.stop - batch.start)
    positions = streamer.unpadded(batch, positions)
    if not layer.routed and len(positions) == len(inputs):
        kinds[positions == 0] = Kind.FIRST
    return kinds
