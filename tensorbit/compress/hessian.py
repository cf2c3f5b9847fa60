"""The Hessian of a layer's rounding error, damped and factored as GPTQ needs it.

A row's error e changes its outputs by e H e', where H is the mean of x'x over the layer's inputs x.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from tensorbit.compress.cholesky import cholesky
from tensorbit.matmul import linear, rough_dtype, tf32
from tensorbit.pattern import STRIP
from tensorbit.rounding_sweep import CHUNK

# The damping is this, times the root of the inputs over the tokens. The fewer the tokens, the more of H is noise.
DAMPING = 1.5
LEAST_DAMPING = 0.1
LOUD_DAMPING = 1e-5  # of the loud tokens' energy, which keeps the factorisation within fp32
NESTED_GROUPS = (STRIP, 32, 16, 1)  # the columns of each stay together, so one order suits every number format


@dataclass(frozen=True)
class Hessian:
    """H = U D U', with U unit upper triangular, in the order in which the columns are rounded.

    The columns are filled up to whole strips, and rounded a chunk at a time.
    """

    energy: Tensor  # [inputs]: H's diagonal, in the layer's own order
    order: Tensor  # [columns]
    importance: Tensor  # [columns]: D, which weighs what is left of each column's error
    within: Tensor  # [columns, CHUNK]: the inverse of each chunk's own block of U
    # For each chunk in turn, bf16 [its columns, all earlier ones]: how far to move its weights for their errors.
    before: Tensor

    def arrays(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def panels(self) -> list[Tensor]:
        """`before`, by chunk, in the type in which this device multiplies them."""
        shapes = [(chunk.stop - chunk.start, chunk.start) for chunk in chunks(len(self.order))]
        flat = self.before.to(rough_dtype(self.before.device)).split([math.prod(shape) for shape in shapes])
        return [panel.view(shape) for panel, shape in zip(flat, shapes, strict=True)]

    def output_energy(self, rows: Tensor) -> float:
        """The sum of e H e' over some rows e."""
        ordered = pad(rows.float(), (0, len(self.order) - rows.shape[1]))[:, self.order]
        total = 0.0
        for chunk, panel in zip(chunks(len(self.order)), self.panels, strict=True):
            moved = ordered[:, chunk] + linear(ordered[:, : chunk.start], panel) if chunk.start else ordered[:, chunk]
            within = self.within[chunk, : len(panel)]
            left = torch.linalg.solve_triangular(within, moved, upper=True, left=False)
            total += (left.square() @ self.importance[chunk]).sum().item()
        return total


def chunks(columns: int) -> list[slice]:
    return [slice(start, min(start + CHUNK, columns)) for start in range(0, columns, CHUNK)]


def factored(gram: Tensor, tokens: int, loud: Tensor | None = None, caution: float = 1.0) -> Hessian:
    """`gram` is X'X of some tokens. `loud` holds further inputs, which are added after the damping.

    Damping raises each input's energy by a share of itself, and by as much of the median input's, since one that
    was quiet in this text may be loud in another. `caution` multiplies that share.
    """
    inputs = len(gram)
    damping = caution * max(LEAST_DAMPING, DAMPING * math.sqrt(inputs / max(tokens, 1)))
    hessian = gram / max(tokens, 1)
    diagonal = hessian.diagonal()
    typical = torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()).clamp(min=1e-30)
    diagonal += damping * (diagonal + typical)
    hessian /= 1 + 2 * damping  # so that e H e' is about what other text would give, however much is damped
    if loud is not None and len(loud):
        loud = loud / math.sqrt(max(tokens, 1))
        hessian.addmm_(loud.T, loud)
        diagonal += LOUD_DAMPING * loud.square().sum(0)
    energy = diagonal.clone()

    padding = -inputs % STRIP
    order = _loudest_first(pad(energy, (0, padding)))
    if padding:
        hessian = pad(hessian, (0, padding, 0, padding))
        hessian.diagonal()[inputs:] = typical
    backwards = order.flip(0)
    hessian = hessian.index_select(0, backwards).index_select(1, backwards)
    return _by_chunks(cholesky(hessian), energy, order)


def _loudest_first(energy: Tensor) -> Tensor:
    """Superblocks, the groups within each, and the columns within each group, all in falling order of energy.

    The columns that are rounded first have the most others left to make up for their errors.
    """
    order = torch.arange(len(energy), device=energy.device)
    whole = len(energy)
    for size in (CHUNK, *NESTED_GROUPS):
        if whole % size:  # such a matrix can have no superblocks
            continue
        parts = order.view(-1, whole // size, size)
        ranks = energy[parts].sum(-1).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten()
        whole = size
    return order


@tf32()
def _by_chunks(lower: Tensor, energy: Tensor, order: Tensor) -> Hessian:
    """`lower` is the Cholesky factor of H with its order reversed. Reversed again, it is U times the root of D."""
    columns = len(order)
    roots = lower.diagonal().flip(0)
    within = lower.new_zeros(columns, CHUNK)
    panels = []
    for chunk in chunks(columns):
        size = chunk.stop - chunk.start
        mirrored = slice(columns - chunk.stop, columns - chunk.start)
        upper = lower[mirrored.start :, mirrored].flip(0, 1) / roots[chunk]  # [up to its last column, its columns]
        identity = torch.eye(size, device=lower.device)
        inverse = torch.linalg.solve_triangular(upper[chunk], identity, upper=True)
        within[chunk, :size] = inverse
        panels.append((inverse.T @ upper[: chunk.start].T).bfloat16().flatten())
    return Hessian(energy, order, roots.square(), within, torch.cat(panels))
