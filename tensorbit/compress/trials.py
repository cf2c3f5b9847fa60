"""Round and prune a few rows of every matrix on trial, to learn what each form would add to the KL divergence.

A row's error e adds about F e H e' / 2, where F is the row's Fisher information and H its input's Hessian.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress.fisher import Fisher
from tensorbit.compress.hessian import Hessian
from tensorbit.compress.quantize import quantize
from tensorbit.compress.rounder import Rounder, column_sizes
from tensorbit.compress.scale_steps import ScaleLimits
from tensorbit.compress.statistics import SharedInput
from tensorbit.compress.tables import embedding_name, read_table, serves_as_head
from tensorbit.number_formats import INT8, NumberFormat
from tensorbit.pattern import Pattern
from tensorbit.planning.measurements import Harm

TRIAL_ROWS = 96
COUNTED_ROWS = 4096  # at a time, so that a large table is never in fp32


class _Sample(NamedTuple):
    """Some rows of a matrix. The sum of `weights` times a measure of each stands for a sum over all its rows."""

    rows: Tensor
    weights: Tensor


def _draw(matrix: Tensor, fisher: Tensor) -> _Sample:
    """Rows are drawn by their Fisher information times their variance, which is about the harm that they do."""
    variances = torch.cat([rows.float().square().mean(1) for rows in matrix.split(COUNTED_ROWS)])
    expected = fisher.to(matrix.device).double() * variances
    running = expected.cumsum(0)
    marks = (torch.arange(TRIAL_ROWS, device=matrix.device) + 0.5) * running[-1] / TRIAL_ROWS
    chosen = torch.searchsorted(running, marks).clamp(max=len(matrix) - 1)
    weights = running[-1] / TRIAL_ROWS / variances[chosen] / 2
    return _Sample(matrix[chosen], weights.nan_to_num(0, 0).float())


@dataclass(frozen=True)
class Trials:
    rounder: Rounder
    fisher: Fisher
    pattern: Pattern

    def _formats(self, columns: int, is_table: bool) -> list[NumberFormat]:
        target = self.rounder.target
        rows = [*target.formats(is_table), *target.superblock_formats]
        return [row for row in rows if columns % row.scales.column_multiple == 0]

    def _limits(self, name: str) -> ScaleLimits:
        return ScaleLimits(self.rounder.target.has_fp16_scales(self.rounder.network.store.entries[name].dtype))

    def of_layers(self, shared: SharedInput) -> dict[str, Harm]:
        """By each layer's first tensor. A layer that no gradient reached is left out."""
        matrices = {layer: self.rounder.network.matrix(layer) for layer in shared.layers}
        samples = {}
        for layer, matrix in matrices.items():
            if (fisher := self.fisher.rows(layer)) is not None:
                samples[layer.sources[0]] = _draw(matrix, fisher)
        if not samples:
            return {}
        sizes = column_sizes(list(matrices.values()))
        rounding = self._rounded(next(iter(samples)), list(samples.values()), sizes, shared.hessian, is_table=False)
        pruning = self._pruned(list(samples.values()), shared.hessian)
        return {name: Harm(rounding=rounding[index], pruning=pruning[index]) for index, name in enumerate(samples)}

    def of_table(self, name: str, head: SharedInput | None) -> Harm:
        """A tied table does harm both as the head and as the embedding."""
        network = self.rounder.network
        table = read_table(network, name)
        harm: Counter[str] = Counter()
        is_head = serves_as_head(network, name, head)
        if head and is_head and (fisher := self.fisher.rows(head.layers[0])) is not None:
            harm.update(
                self._rounded(name, [_draw(table, fisher)], column_sizes([table]), head.hessian, is_table=True)[0]
            )
        if not is_head or name == embedding_name(network):
            rows = _draw(table, torch.ones(len(table))).rows
            energies = rows.float().square().sum(1)
            for number_format in self._formats(table.shape[1], is_table=True):
                losses = quantize(rows, number_format, limits=self._limits(name)).losses
                harm.update(
                    {number_format.name: self.fisher.embedding * (losses / energies).nan_to_num().mean().item() / 2}
                )
        return Harm(rounding=dict(harm))

    def _rounded(
        self, name: str, samples: Sequence[_Sample], sizes: Tensor, hessian: Hessian, is_table: bool
    ) -> list[dict[str, float]]:
        """For each sample, its harm in each of the target's formats."""
        rows = torch.cat([sample.rows for sample in samples])
        harms: list[dict[str, float]] = [{} for _ in samples]
        for number_format in self._formats(rows.shape[1], is_table):
            factors = self.rounder.factors_for(name, sizes, hessian, number_format)
            losses = quantize(rows, number_format, hessian, factors, limits=self._limits(name)).losses
            for harm, total in zip(harms, _totals(samples, losses), strict=True):
                harm[number_format.name] = total
        return harms

    def _pruned(self, samples: Sequence[_Sample], hessian: Hessian) -> list[float]:
        """The mask is Wanda's, and the same sweep makes up for the weights that it removes."""
        rows = torch.cat([sample.rows for sample in samples])
        if rows.shape[1] % self.pattern.m:
            return [0.0] * len(samples)
        mask = kernels.choose_mask(rows.float() * hessian.energy.sqrt(), self.pattern)
        return _totals(samples, quantize(rows, INT8, hessian, mask=mask).losses)


def _totals(samples: Sequence[_Sample], losses: Tensor) -> list[float]:
    return [(sample.weights @ own).item() for sample, own in zip(samples, losses.split(TRIAL_ROWS), strict=True)]
