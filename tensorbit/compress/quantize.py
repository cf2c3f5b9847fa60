"""Round a matrix to integers so that its outputs change least. Pruned weights stay zero."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.compress.levels import Quantized, choose_scales, in_groups, per_column, round_to_levels, row_scales
from tensorbit.compress.solvers import EACH_ROW, conjugate_gradients
from tensorbit.compress.superblocks import scale_steps, storable_scales
from tensorbit.matmul import linear, rough_dtype, rough_product
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import ceil_div
from tensorbit.planning.folding import Fold

ROUNDS = 9  # in which the groups are rounded
CG_STEPS = 3  # after each round
SWEEPS = 2  # over the columns, in a refit of the levels
SWEEP_SETS = 24  # of columns that move at once


def column_factors(weights: Tensor, mask: Tensor, input_sizes: Tensor, number_format: NumberFormat) -> Tensor:
    """Factors between those that would even out the weights and the inputs, since both are rounded."""
    weight_sizes = (weights.square().sum(0) / mask.sum(0).clamp(min=1)).sqrt()
    weight_power, input_power = number_format.factor_powers
    factors = _floored(weight_sizes) ** weight_power / _floored(input_sizes) ** input_power
    geometric_mean = factors.log().mean().exp()
    return (factors / geometric_mean).bfloat16().float()


def allowed_factors(factors: Tensor, tensor: str, folds: Mapping[str, Fold] | None) -> Tensor:
    """The nearest factors that can be folded away. With `folds` of None, the target keeps any."""
    if folds is None:
        return factors
    if tensor not in folds:
        return torch.ones_like(factors)
    by_row = folds[tensor].by_row(factors)
    shared = by_row.log().mean(1, keepdim=True).exp()
    return shared.expand_as(by_row).flatten().bfloat16().float()


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=(sizes.mean() * 1e-2).clamp(min=1e-18))


@dataclass(frozen=True)
class _Objective:
    """Minimise tr(E hessian E'), where E = levels * scales * unit - target, and levels are 0 outside the mask.

    The columns are filled up to whole groups, and the groups come weightiest first.
    """

    number_format: NumberFormat
    target: Tensor  # [rows, columns]
    mask: Tensor  # [rows, columns]
    hessian: Tensor  # [columns, columns]
    unit: Tensor  # [columns]
    scale_steps: Tensor | None  # [rows, groups, 1], for a format with superblocks

    def storable(self, scales: Tensor, groups: slice) -> Tensor:
        """For the scales of some groups, as [rows, groups, 1]."""
        return storable_scales(scales, None if self.scale_steps is None else self.scale_steps[:, groups])

    def per_column(self, scales: Tensor) -> Tensor:
        return per_column(scales, self.number_format.group_size, len(self.unit))


def quantize(
    weights: Tensor, mask: Tensor, hessian: Tensor, input_sizes: Tensor, factors: Tensor, number_format: NumberFormat
) -> Quantized:
    """Minimise tr(E hessian E'), E = (quantized - weights) * input_sizes, over the weights that `mask` keeps.

    Groups are rounded a few at a time, the weightiest first. After each round the weights that are still free move
    to make up for it. Last, single levels and scales move wherever that helps.
    """
    group_size = number_format.group_size
    padding = -len(factors) % group_size
    unit = input_sizes * factors
    unit = unit / unit.max()
    target = pad(weights / factors * unit, (0, padding))
    span_order = in_groups(target.square().sum(0), group_size).sum(-1).argsort(descending=True, stable=True)
    columns = in_groups(torch.arange(target.shape[1], device=target.device), group_size)[span_order].flatten()
    steps = scale_steps(in_groups(weights / factors, group_size), number_format)
    objective = _Objective(
        number_format,
        target=target[:, columns],
        mask=pad(mask, (0, padding))[:, columns],
        hessian=pad(hessian, (0, padding, 0, padding))[columns][:, columns].to(rough_dtype(weights.device)),
        unit=pad(unit, (0, padding), value=1.0)[columns],
        scale_steps=None if steps is None else steps[:, span_order],
    )
    del target
    levels, scales = _round_in_turn(objective)
    for _ in range(number_format.refits):
        levels = _refit_levels(objective, levels, scales)
        scales = _refit_scales(objective, levels, scales)
    levels = levels.to(torch.int8)[:, columns.argsort()[: len(factors)]]
    return Quantized(number_format, levels, scales[:, span_order.argsort()].bfloat16(), factors.bfloat16())


def _round_in_turn(objective: _Objective) -> tuple[Tensor, Tensor]:
    """Levels and scales, from left to right."""
    number_format = objective.number_format
    group_size = number_format.group_size
    groups = len(objective.unit) // group_size
    edges = sorted({groups * turn // ROUNDS * group_size for turn in range(ROUNDS + 1)})
    current = objective.target.clone()
    fixed_scales = None
    if number_format.row_limit:  # a scale for a whole row must be chosen before its first group is rounded
        fixed_scales = row_scales(in_groups(current / objective.unit, group_size), number_format)
    levels = []
    scales = []
    for start, stop in itertools.pairwise(edges):
        if start > 0:
            _compensate(objective, current, start)
        unit = objective.unit[start:stop]
        weights = in_groups(current[:, start:stop] / unit, group_size)
        own_spans = slice(start // group_size, stop // group_size)
        if fixed_scales is None:
            own_scales = choose_scales(weights, in_groups(unit.square(), group_size), number_format)
            own_scales = objective.storable(own_scales, own_spans)
        else:
            own_scales = fixed_scales[:, own_spans]
        own_levels = round_to_levels(weights, own_scales, number_format)
        current[:, start:stop] = (own_levels * own_scales).flatten(1) * unit
        levels.append(own_levels)
        scales.append(own_scales)
    return torch.cat(levels, 1).flatten(1), torch.cat(scales, 1)[..., 0]


def _compensate(objective: _Objective, current: Tensor, start: int) -> None:
    """Move the weights from column `start` on, in place, to make up for the rounding of those before."""
    residual = linear(objective.target - current, objective.hessian[start:])
    curvature = partial(linear, weight=objective.hessian[start:, start:].contiguous())
    conjugate_gradients(current[:, start:], objective.mask[:, start:], residual, curvature, EACH_ROW, CG_STEPS)


def _refit_levels(objective: _Objective, levels: Tensor, scales: Tensor) -> Tensor:
    """Coordinate descent. Columns hardly interact, so a set of them moves at once, in each row where that helps."""
    steps = objective.per_column(scales) * objective.unit * objective.mask  # what one level adds to the error
    gradient = linear(levels * steps - objective.target, objective.hessian)
    hessian = objective.hessian
    diagonal = hessian.diagonal().float().clamp(min=1)[:, None]
    # As [columns, rows], a set of columns is contiguous.
    levels = levels.T.contiguous()
    steps = steps.T.contiguous()
    gradient = gradient.T.contiguous()
    width = ceil_div(len(hessian), SWEEP_SETS)
    for _, start in itertools.product(range(SWEEPS), range(0, len(hessian), width)):
        columns = slice(start, start + width)
        optimum = levels[columns] * steps[columns] - gradient[columns] / diagonal[columns]
        change = round_to_levels(optimum, steps[columns], objective.number_format) - levels[columns]
        moved = change * steps[columns]
        rise = (moved * (2 * gradient[columns] + hessian[columns, columns].float() @ moved)).sum(0)
        helps = (rise < 0).float()
        levels[columns] += change * helps
        gradient += rough_product(hessian[:, columns], moved * helps)
    return levels.T


def _refit_scales(objective: _Objective, levels: Tensor, scales: Tensor) -> Tensor:
    """Give each group in turn its best scale."""
    group_size = objective.number_format.group_size
    directions = levels * objective.unit  # in which each scale moves the error
    gradient = linear(directions * objective.per_column(scales) - objective.target, objective.hessian)
    scales = scales.clone()
    for index, direction in enumerate(directions.split(group_size, 1)):
        columns = slice(index * group_size, (index + 1) * group_size)
        image = rough_product(direction, objective.hessian[columns])
        change = -(gradient[:, columns] * direction).sum(1) / (image[:, columns] * direction).sum(1)
        best = scales[:, index] + change.nan_to_num(0, 0, 0)
        better = objective.storable(best[:, None, None], slice(index, index + 1)).flatten()
        if objective.number_format.positive_scales:
            better = torch.where(better > 0, better, scales[:, index])
        gradient.addcmul_(image, (better - scales[:, index])[:, None])
        scales[:, index] = better
    return scales
