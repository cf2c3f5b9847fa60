"""Round a matrix to integers so that its outputs change least, by GPTQ in its LDLQ form. Pruned weights stay zero.

It minimises e H e' for each row's error e. Unlike GPTQ, a group chooses its scale only when its turn comes, among
those that the file can store, and the loudest columns go first without leaving their groups.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit import kernels
from tensorbit.compress.hessian import Hessian, chunks
from tensorbit.compress.scale_steps import ScaleLimits, grid_of, scale_steps
from tensorbit.matmul import rough_dtype
from tensorbit.number_formats import NumberFormat
from tensorbit.pattern import STRIP, ceil_div
from tensorbit.quantized import Quantized
from tensorbit.rounding_sweep import CHUNK, ROWS_AT_ONCE, Chunk
from tensorbit.scale_schemes import AffineScales, RowScale

CPU_ROWS = 544  # for each thread at once, so a chunk stays in its cache. A power of two would crowd a few cache sets.
GPU_WEIGHTS = 1 << 27  # at once: every row is a thread, and a GPU wants many


class Rounded(NamedTuple):
    quantized: Quantized
    losses: Tensor  # [rows]: e H e'


def quantize(
    weights: Tensor,
    number_format: NumberFormat,
    hessian: Hessian | None = None,
    factors: Tensor | None = None,
    mask: Tensor | None = None,
    limits: ScaleLimits | None = None,
) -> Rounded:
    """Without a `hessian`, each weight takes its nearest level. `mask` is True where a weight is kept."""
    rows, columns = weights.shape
    if factors is None:
        factors = torch.ones(columns, device=weights.device)
    limits = limits or ScaleLimits()
    if isinstance(number_format.scales, AffineScales) and (gains := limits.gains) is not None:
        # Its file holds each scale and offset times the row's gain, and it is that which must be a value of bf16.
        gained = quantize(weights * gains[:, None], number_format, hessian, factors, mask, replace(limits, gains=None))
        return Rounded(gained.quantized.times_rows(1 / gains.cpu().numpy()), gained.losses / gains.square())
    sweep = _Sweep.of(number_format, hessian, factors)
    at_once = CPU_ROWS * torch.get_num_threads() if weights.is_cpu else max(1, GPU_WEIGHTS // columns)
    parts = []
    for start in range(0, rows, at_once):
        some = slice(start, start + at_once)
        parts.append(sweep.round_rows(weights[some], None if mask is None else mask[some], limits.of_rows(some)))
    return Rounded(Quantized.stacked([part.quantized for part in parts]), torch.cat([part.losses for part in parts]))


@dataclass(frozen=True)
class _Sweep:
    """What all rows share. Its columns are in the order of rounding, and the weights are divided by their factors."""

    number_format: NumberFormat
    source_factors: Tensor  # in the layer's own order
    order: Tensor
    factors: Tensor  # [columns, 1]
    importance: Tensor
    feedbacks: list[Tensor]  # within each chunk
    panels: list[Tensor] | None

    @classmethod
    def of(cls, number_format: NumberFormat, hessian: Hessian | None, source_factors: Tensor) -> "_Sweep":
        factors = pad(source_factors, (0, -len(source_factors) % STRIP), value=1.0)
        if hessian is None:
            order = torch.arange(len(factors), device=factors.device)
            no_feedback = [factors.new_zeros(1)] * len(chunks(len(order)))
            return cls(number_format, source_factors, order, factors[:, None], factors.square(), no_feedback, None)
        factors = factors[hessian.order]
        feedbacks = []
        for chunk in chunks(len(factors)):
            own = factors[chunk]
            feedbacks.append(hessian.within[chunk, : len(own)] * own[:, None] / own)
        importance = hessian.importance * factors.square()
        return cls(
            number_format, source_factors, hessian.order, factors[:, None], importance, feedbacks, hessian.panels
        )

    def _by_columns(self, matrix: Tensor) -> Tensor:
        """[rows, columns] as [columns in order, rows], filled up with zeros."""
        rows, columns = matrix.shape
        return pad(matrix, (0, len(self.order) - columns, 0, -rows % ROWS_AT_ONCE)).T.contiguous()[self.order]

    def round_rows(self, matrix: Tensor, mask: Tensor | None, limits: ScaleLimits) -> Rounded:
        number_format = self.number_format
        group_size = number_format.group_size
        weights = self._by_columns(matrix)
        kept = None if mask is None else self._by_columns(mask)
        columns, rows = weights.shape
        floats = self.importance
        limits = limits.filled_up(rows)
        if isinstance(number_format.scales, RowScale):
            limits = replace(limits, row_peaks=(weights / self.factors).abs().amax(0))
        levels = torch.empty_like(weights, dtype=torch.int8)
        errors = torch.empty_like(weights, dtype=rough_dtype(weights.device))
        scales = floats.new_empty(columns // group_size, rows)
        offsets = torch.empty_like(scales)
        steps = floats.new_empty(ceil_div(columns, CHUNK), 2, rows)
        losses = floats.new_zeros(rows)
        choices = (
            torch.tensor(number_format.usable_levels).to(floats),
            torch.tensor(number_format.scale_trials).to(floats),
        )
        for index, chunk in enumerate(chunks(columns)):
            groups = slice(chunk.start // group_size, chunk.stop // group_size)
            originals = weights[chunk].float()
            moved = originals + self.panels[index] @ errors[: chunk.start] if self.panels and index else originals
            values = moved / self.factors[chunk]
            steps[index] = scale_steps(values, number_format, limits)
            own_kept = floats.new_zeros(1) if kept is None else kept[chunk].float()
            given = values, own_kept, self.feedbacks[index], self.importance[chunk], steps[index], *choices
            arrays = Chunk(*given, scales[groups], offsets[groups], losses)
            kernels.round_chunk(arrays, grid_of(number_format), torch.get_num_threads())
            levels[chunk] = values
            if self.panels:
                rounded = values.view(-1, group_size, rows).mul_(scales[groups, None]).sub_(offsets[groups, None])
                errors[chunk] = torch.addcmul(originals, rounded.flatten(0, 1), self.factors[chunk], value=-1)
        if isinstance(number_format.scales, RowScale):  # even a group of zeros
            scales[:] = steps[0, 0]
        real = slice(len(matrix))
        return Rounded(self._in_own_order(levels, scales, offsets, steps).rows(real), losses[real])

    def _in_own_order(self, levels: Tensor, scales: Tensor, offsets: Tensor, steps: Tensor) -> Quantized:
        """From arrays whose first dimension runs over the columns, the groups or the superblocks, as they went."""
        number_format = self.number_format
        columns = len(self.source_factors)

        def by_rows(array: Tensor, size: int) -> np.ndarray:
            places = self.order[::size].argsort()[: ceil_div(columns, size)]
            return array[places].movedim(-1, 0).contiguous().cpu().numpy()

        group_size = number_format.group_size
        factors = self.source_factors.cpu().numpy()
        quantized = Quantized(number_format, by_rows(levels, 1), by_rows(scales, group_size), factors)
        has_offsets = number_format.scales.has_offsets
        if has_offsets:
            quantized = replace(quantized, offsets=by_rows(offsets, group_size))
        if number_format.has_superblocks:
            quantized = replace(quantized, steps=by_rows(steps[:, : 1 + has_offsets], CHUNK))
        return quantized
