"""Order an MLP's neurons so that each group of the last layer's columns has weak weights to drop."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tensorbit.pattern import Pattern

ROUNDS = 8
MOST_GROUPS = 512  # that swap columns among themselves in one round, since the cost grows with their square


def find_order(saliency: Tensor, pattern: Pattern, seed: int) -> Tensor:
    """The order of the columns of [rows, columns] in which the pattern drops least saliency.

    Each round takes one column out of every group, and gives those back by a linear assignment.
    """
    columns = saliency.T.contiguous()
    # To start, deal the columns out from the weakest to the strongest, so that each group has some of both.
    groups = columns.sum(1).argsort(stable=True).view(pattern.m, -1).T.contiguous()
    random = torch.Generator().manual_seed(seed)
    for turn in range(ROUNDS):
        place = turn % pattern.m
        for some in torch.randperm(len(groups), generator=random).to(groups.device).split(MOST_GROUPS):
            groups[some, place] = _reassigned(columns, groups[some], place, pattern)
    return groups.flatten()


def _reassigned(columns: Tensor, groups: Tensor, place: int, pattern: Pattern) -> Tensor:
    """The best column for each group's `place`, among those that are there now."""
    moving = groups[:, place]
    staying = torch.cat([groups[:, :place], groups[:, place + 1 :]], 1)
    # In each row, a group drops either the newcomer or its weight at this threshold, whichever is smaller.
    thresholds = columns[staying].sort(1).values[:, pattern.m - pattern.n - 1]
    # min(a, b) = (a + b - |a - b|) / 2, and a + b adds up to the same for every assignment.
    distances = torch.cdist(thresholds, columns[moving], p=1)
    _, chosen = linear_sum_assignment(distances.nan_to_num().cpu().numpy(), maximize=True)
    return moving[torch.from_numpy(chosen).to(moving.device)]


def reordered_rows(order: Tensor, rows: Tensor) -> Tensor:
    """Of a matrix or a bias, with one run of rows for the neurons or several."""
    return rows.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
