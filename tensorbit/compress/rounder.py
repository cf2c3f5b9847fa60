"""Round layers for one target: choose their column factors, fold those where the target needs it, and then solve."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.compress.hessian import Hessian
from tensorbit.compress.quantize import quantize
from tensorbit.compress.scale_steps import ScaleLimits
from tensorbit.compress.statistics import SharedInput
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import ceil_div
from tensorbit.planning.folding import Fold
from tensorbit.quantized import Quantized
from tensorbit.targets import Target

FACTOR_ROWS = 1024  # spread over a layer, which give its columns' sizes
ERROR_ROWS = 32  # likewise, for the error that is reported


class RoundedLayer(NamedTuple):
    quantized: Quantized
    error: float  # of the outputs, relative


def column_sizes(matrices: Sequence[Tensor]) -> Tensor:
    """The size of the weights in each column of matrices that share an input. Zeros are pruned, and do not count."""
    rows = torch.cat([matrix[:: ceil_div(len(matrix), FACTOR_ROWS)].float() for matrix in matrices])
    return (rows.square().sum(0) / rows.count_nonzero(0).clamp(min=1)).sqrt()


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=(sizes.mean() * 1e-2).clamp(min=1e-18))


class Rounder:
    """`folds` gives the matrices whose factors the target can fold away. It is not read if the target keeps any."""

    def __init__(self, network: Network, target: Target, folds: Mapping[str, Fold]) -> None:
        self.network = network
        self.target = target
        self.folds = {} if target.has_factors else folds
        self._fold_into = {producer: fold for fold in self.folds.values() for producer in fold.producers}
        self._factors: dict[str, Tensor] = {}  # by a layer's first tensor

    def factors_for(self, name: str, sizes: Tensor, hessian: Hessian, number_format: NumberFormat) -> Tensor:
        """Of a tensor, as in AWQ: between the factors that would even out the weights' `sizes`, and the inputs'."""
        holds_experts = len(self.network.store.entries[name].shape) > 2  # whose inputs differ
        if holds_experts or not (self.target.has_factors or name in self.folds):
            return torch.ones_like(sizes)
        weight_power, input_power = number_format.factor_powers
        logarithms = weight_power * _floored(sizes).log() - input_power * _floored(hessian.energy.sqrt()).log()
        if not self.target.has_factors:
            by_row = self.folds[name].by_row(logarithms)
            logarithms = by_row.mean(1, keepdim=True).expand_as(by_row).flatten()
        return (logarithms - logarithms.mean()).exp().bfloat16().float()

    def choose_factors(
        self, weights: Mapping[Layer, Tensor], formats: Mapping[Layer, NumberFormat], hessian: Hessian
    ) -> None:
        """For layers that share an input. They share these too, so that the runtime rounds that input only once."""
        layers = list(weights)
        coarsest = min((formats[layer] for layer in layers), key=lambda number_format: number_format.bits)
        factors = self.factors_for(layers[0].sources[0], column_sizes(list(weights.values())), hessian, coarsest)
        for layer in layers:
            self._factors.setdefault(layer.sources[0], factors)

    def limits(self, name: str) -> ScaleLimits:
        """Of a tensor. If its rows take the next layer's factors, those are settled from now on."""
        entries = self.network.store.entries
        gains = None
        if fold := self._fold_into.get(name):
            (reader,) = fold.readers
            ones = torch.ones(entries[reader].shape[1], device=self.network.device)
            gains = fold.by_row(self._factors.setdefault(reader, ones))[:, 0].flatten()
            gains = pad(gains, (fold.first_row, 0), value=1.0)
        return ScaleLimits(self.target.has_fp16_scales(entries[name].dtype), gains)

    def round(
        self,
        layer: Layer,
        weights: Tensor,
        number_format: NumberFormat,
        hessian: Hessian | None,
        mask: Tensor | None = None,
    ) -> Quantized:
        name = layer.sources[0]
        factors = self._factors.get(name)
        return quantize(weights, number_format, hessian, factors, mask, self.limits(name)).quantized

    def round_dense(
        self, inputs: Sequence[SharedInput], formats: Mapping[Layer, NumberFormat], dense: set[Layer]
    ) -> dict[Layer, RoundedLayer]:
        """Round those of a block's `dense` layers that have statistics. `formats` covers its pruned layers too."""
        inputs = [shared for shared in inputs if dense.intersection(shared.layers)]
        for layers, hessian in inputs:  # all first, since a layer's rows may take the factors of a later one
            weights = {layer: self.network.matrix(layer) for layer in layers if layer in formats}
            self.choose_factors(weights, formats, hessian)
        rounded = {}
        for layers, hessian in inputs:
            for layer in filter(dense.__contains__, layers):
                original = self.network.matrix(layer)
                quantized = self.round(layer, original, formats[layer], hessian)
                rounded[layer] = RoundedLayer(quantized, _output_error(original, quantized, hessian))
        return rounded


def _output_error(original: Tensor, quantized: Quantized, hessian: Hessian) -> float:
    some = slice(None, None, ceil_div(len(original), ERROR_ROWS))
    before = original[some].float()
    after = torch.from_numpy(quantized.rows(some).weights()).to(before.device)
    whole = hessian.output_energy(before)
    return math.sqrt(hessian.output_energy(after - before) / whole) if whole > 0 else 0.0
