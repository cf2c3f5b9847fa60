"""The measures of models that write no text. Each takes the dense rows of output, ours, and any labels."""

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.models import tasks
from tensorbit.models.modality import kl_divergence

NEIGHBOURS = 10
TEMPERATURE = 0.05  # that turns cosines into chances of being retrieved
Found = dict[str, float]


def _share(hits: Tensor) -> float:
    return hits.float().mean().item()


def _labels(dense: Tensor, ours: Tensor, labels: Tensor) -> Found:
    found = {"kl_divergence": kl_divergence(ours, dense).item() / len(dense)}
    found["top1_agreement"] = _share(dense.argmax(1) == ours.argmax(1))
    if (known := labels >= 0).any():
        for side, rows in (("dense", dense), ("pruned", ours)):
            found[f"{side}_accuracy"] = _share(rows.argmax(1)[known] == labels[known])
    return found


def _tokens(dense: Tensor, ours: Tensor, labels: Tensor) -> Found:
    """Most tokens have one label, such as O, so a model that gave only that would agree on most."""
    theirs, own = dense.argmax(1), ours.argmax(1)
    marked = (theirs != theirs.mode().values) | (own != theirs.mode().values)
    return _labels(dense, ours, labels) | (
        {"marked_agreement": _share((theirs == own)[marked])} if marked.any() else {}
    )


def _scores(dense: Tensor, ours: Tensor, _: Tensor) -> Found:
    found = _labels(functional.pad(dense, (1, 0)), functional.pad(ours, (1, 0)), torch.empty(0))
    ranks = torch.cat([dense, ours], 1).argsort(0).argsort(0).float()
    return found | ({"rank_correlation": ranks.T.corrcoef()[0, 1].item()} if len(dense) > 1 else {})


def _embeddings(dense: Tensor, ours: Tensor, _: Tensor) -> Found:
    dense, ours, count = functional.normalize(dense), functional.normalize(ours), min(NEIGHBOURS, len(dense) - 1)
    theirs, own = ((rows @ rows.T).fill_diagonal_(-2) / TEMPERATURE for rows in (dense, ours))
    found = _labels(theirs, own, torch.empty(0)) | {"cosine": (dense * ours).sum(1).mean().item()}
    shared = theirs.topk(count).indices[:, :, None] == own.topk(count).indices[:, None]
    return found | ({"neighbour_overlap": _share(shared.any(2))} if count else {})


MEASURES = {
    tasks.IMAGES: _labels,
    tasks.SEQUENCES: _labels,
    tasks.TOKENS: _tokens,
    tasks.SCORES: _scores,
    tasks.EMBEDDINGS: _embeddings,
}
