"""A layer's compressed weights, and the way to get them without data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress.rounder import Rounder
from tensorbit.compress.solvers import round_to
from tensorbit.models.layers import Layer
from tensorbit.planning.form import Form
from tensorbit.quantized import Quantized

UNREACHED = "no calibration token reached it: {}"


@dataclass(frozen=True)
class Solved:
    weight: Tensor  # [outputs, inputs], in the source's type
    mask: Tensor | None  # True where a weight is kept; None if the layer is dense
    quantized: Quantized | None = None  # what `weight` stands for, if it is stored as integers
    error: float = 0.0  # relative: of the outputs, or of the weights where no data was used
    note: str = ""

    def kept(self) -> Tensor:
        """The mask, also of a dense layer."""
        return torch.ones_like(self.weight, dtype=torch.bool) if self.mask is None else self.mask


def dequantized(quantized: Quantized, dtype: torch.dtype, device: torch.device) -> Tensor:
    return round_to(torch.from_numpy(quantized.weights()).to(device), dtype)


def by_magnitude(rounder: Rounder, layer: Layer, form: Form, note: str = "") -> Solved:
    """Keep the largest weights, and round them to the nearest level."""
    original = rounder.network.matrix(layer)
    weight = original
    mask = None
    quantized = None
    if form.pattern:
        mask = kernels.choose_mask(original, form.pattern)
        weight = torch.where(mask, original, 0)
    if form.number_format:
        quantized = rounder.round(layer, weight, form.number_format, hessian=None, mask=mask)
        weight = dequantized(quantized, original.dtype, original.device)
    error = (weight - original).float().norm() / original.float().norm()
    return Solved(weight, mask, quantized, error.nan_to_num().item(), note)
