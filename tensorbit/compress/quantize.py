"""Round weights to integers, with a scale for each span of a row. Zeros stay zero."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.compress.solvers import conjugate_gradients
from tensorbit.dtypes import to_torch
from tensorbit.encodings import Integer
from tensorbit.formats.store import Store
from tensorbit.matmul import linear, rough_dtype
from tensorbit.models.layers import Layer
from tensorbit.pattern import SPAN, ceil_div

# The level that a span's largest weight is given, less the lowest level's size. Above 0, it is clipped.
TRIALS = {4: (0.0, -1.0, -0.5, 0.45, 0.9, 1.5, 2.2), 8: (-1.0,)}
# Powers of a column's weights' size, and of its input's. Rounding inputs wants 0.5 of each, and coarse weights less.
BALANCE = {4: (0.65, 0.25), 8: (0.5, 0.5)}
ROUNDS = 9
CG_STEPS = 3
REFITS, SWEEPS, SWEEP_SETS = 2, 2, 24
CHUNK = 1 << 18  # weights whose scales are tried at once, within the cache


@dataclass(frozen=True)
class Quantized:
    """weights = levels * scales * factors"""

    levels: Tensor  # int8 [rows, columns]
    scales: Tensor  # bf16 [rows, spans]
    factors: Tensor  # bf16 [columns]

    def weights(self) -> Tensor:
        return self.levels.float() * _per_column(self.scales.float(), self.levels) * self.factors.float() + 0.0

    def split(self, rows: list[int]) -> list["Quantized"]:
        parts = zip(self.levels.split(rows), self.scales.split(rows), strict=True)
        return [Quantized(levels, scales, self.factors) for levels, scales in parts]

    def map(self, choose: Callable[[Tensor], Tensor]) -> "Quantized":
        """With other rows."""
        return Quantized(choose(self.levels), choose(self.scales), self.factors)


def read_quantized(store: Store, layer: Layer, device: torch.device) -> Quantized:
    parts = [cast(Integer, store.encoded(name)).parts() for name in layer.sources]
    levels, scales = (torch.cat([torch.from_numpy(part[index]) for part in parts]) for index in (0, 1))
    rows = slice(None) if layer.slot is None else slice(layer.slot * layer.shape[0], (layer.slot + 1) * layer.shape[0])
    scales, factors = scales[rows].view(torch.bfloat16), to_torch(parts[0][2], "bf16")
    return Quantized(levels[rows].to(device), scales.to(device), factors.to(device))


def _per_column(scales: Tensor, like: Tensor) -> Tensor:
    return scales.repeat_interleave(SPAN, 1)[:, : like.shape[1]]


def in_spans(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[-1] % SPAN)).unflatten(-1, (-1, SPAN))


def _levels(weights: Tensor, scales: Tensor, bits: int) -> Tensor:
    lowest = 2 ** (bits - 1)
    return (weights * torch.where(scales == 0, 0, 1 / scales)).nan_to_num_().round_().clamp_(-lowest, lowest - 1)


def _choose_scales(spans: Tensor, energy: Tensor, bits: int) -> Tensor:
    """For [rows, spans, SPAN]: try several, refit each by least squares, and keep the least weighted error."""
    chosen = []
    for part in spans.split(max(1, CHUNK // spans[0].numel())):
        low, high = part.amin(-1, keepdim=True), part.amax(-1, keepdim=True)
        peak, best, gain = torch.where(-low > high, low, high), torch.zeros_like(low), torch.zeros_like(low)
        for excess in TRIALS[bits]:
            levels = _levels(part, -peak / (2 ** (bits - 1) + excess), bits)
            weighted = levels * energy
            overlap, size = ((weighted * other).sum(-1, keepdim=True) for other in (part, levels))
            fitted = (overlap / size).nan_to_num_(0, 0, 0)
            best, gain = torch.where(fitted * overlap > gain, fitted, best), torch.maximum(fitted * overlap, gain)
        chosen.append(best.bfloat16().float())
    return torch.cat(chosen)


def round_to_nearest(weights: Tensor, bits: int) -> Quantized:
    """Needs no data, and holds only a part of the matrix in fp32."""
    levels, scales = [], []
    for rows in weights.split(max(1, 16 * CHUNK // weights.shape[1])):
        spans = in_spans(rows.float())
        scales.append(_choose_scales(spans, spans.new_ones(1), bits))
        levels.append(_levels(spans, scales[-1], bits).flatten(1)[:, : weights.shape[1]].to(torch.int8))
    factors = weights.new_ones(weights.shape[1], dtype=torch.bfloat16)
    return Quantized(torch.cat(levels), torch.cat(scales)[..., 0].bfloat16(), factors)


def _balance(weights: Tensor, activations: Tensor, bits: int) -> Tensor:
    """Factors between those for weights and inputs of even size, since both are rounded."""
    sizes = (weights.square().sum(0) / (weights != 0).sum(0).clamp(min=1)).sqrt()
    sizes, activations = (x.clamp(min=(x.mean() * 1e-2).clamp(min=1e-18)) for x in (sizes, activations))
    factors = sizes ** BALANCE[bits][0] / activations ** BALANCE[bits][1]
    return (factors / factors.log().mean().exp()).bfloat16().float()


def quantize(weights: Tensor, hessian: Tensor, activations: Tensor, bits: int, balanced: bool = True) -> Quantized:
    """Minimise tr(E hessian E'), E = (quantized - weights) * activations, on the non-zeros of `weights`.

    Spans are rounded a few at a time, the weightiest first. After each round the weights that are still free move
    to make up for it. Last, single levels and scales move wherever that helps.
    """
    factors = _balance(weights, activations, bits) if balanced else torch.ones_like(activations)
    unit = activations * factors  # from a level times its scale, to the objective's terms
    unit, spare = unit / unit.max(), -len(unit) % SPAN
    target, unit = pad(weights / factors * unit, (0, spare)), pad(unit, (0, spare), value=1.0)
    order = in_spans(target.square().sum(0)).sum(-1).argsort(descending=True, stable=True)
    columns = in_spans(torch.arange(len(unit), device=unit.device))[order].flatten()
    hessian = pad(hessian, (0, spare, 0, spare))[columns][:, columns].to(rough_dtype(weights.device))
    target, unit = target[:, columns], unit[columns]
    levels, scales = _round_in_turn(target, hessian, unit, bits)
    for _ in range(REFITS):
        levels = _descend(levels, _per_column(scales, target) * unit * (target != 0), target, hessian, bits)
        scales = _refit_scales(levels * unit, scales, target, hessian)
    levels = levels.to(torch.int8)[:, columns.argsort()[: len(factors)]]
    return Quantized(levels, scales[:, order.argsort()].bfloat16(), factors.bfloat16())


def _round_in_turn(target: Tensor, hessian: Tensor, unit: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Levels and scales, from left to right."""
    current, spans, levels, scales = target.clone(), len(unit) // SPAN, [], []
    edges = sorted({spans * turn // ROUNDS * SPAN for turn in range(ROUNDS + 1)})
    for start, stop in itertools.pairwise(edges):
        if start:
            curvature = partial(linear, weight=hessian[start:, start:].contiguous())
            conjugate_gradients(
                current[:, start:], linear(target - current, hessian[start:]), curvature, (1,), CG_STEPS
            )
        own = unit[start:stop]
        plain = in_spans(current[:, start:stop] / own)
        scales.append(_choose_scales(plain, in_spans(own.square()), bits))
        levels.append(_levels(plain, scales[-1], bits))
        current[:, start:stop] = (levels[-1] * scales[-1]).flatten(1) * own
    return torch.cat(levels, 1).flatten(1), torch.cat(scales, 1)[..., 0]


def _descend(levels: Tensor, steps: Tensor, target: Tensor, hessian: Tensor, bits: int) -> Tensor:
    """Coordinate descent. Columns hardly interact, so a set of them moves at once, in each row where that helps."""
    slope, hessian = linear(levels * steps - target, hessian), hessian.float()
    levels, steps, slope = (matrix.T.contiguous() for matrix in (levels, steps, slope))
    diagonal, width = hessian.diagonal().clamp(min=1)[:, None], ceil_div(len(hessian), SWEEP_SETS)
    for start in [*range(0, len(hessian), width)] * SWEEPS:
        own = slice(start, start + width)
        change = _levels(levels[own] * steps[own] - slope[own] / diagonal[own], steps[own], bits) - levels[own]
        moved = change * steps[own]
        helps = (moved * (2 * slope[own] + hessian[own, own] @ moved)).sum(0) < 0
        levels[own] += change * helps
        slope.addmm_(hessian[:, own], moved * helps)
    return levels.T


def _refit_scales(shapes: Tensor, scales: Tensor, target: Tensor, hessian: Tensor) -> Tensor:
    """Give each span in turn its best scale, where the weights are `shapes` times the scales."""
    slope, scales = linear(shapes * _per_column(scales, target) - target, hessian), scales.clone()
    for index, shape in enumerate(shapes.split(SPAN, 1)):
        own = slice(index * SPAN, (index + 1) * SPAN)
        image = shape @ hessian[own].float()
        change = -(slope[:, own] * shape).sum(1) / (image[:, own] * shape).sum(1)
        better = (scales[:, index] + change.nan_to_num(0, 0, 0)).bfloat16().float()
        slope.addcmul_(image, (better - scales[:, index])[:, None])
        scales[:, index] = better
    return scales
