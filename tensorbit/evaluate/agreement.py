"""The measures of models that write no text. `dense` and `compressed` hold a row of output for each prediction."""

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.evaluate.results import Quality
from tensorbit.models import tasks
from tensorbit.models.modality import kl_divergence

NEIGHBOURS = 10
TEMPERATURE = 0.05  # turns cosines into the logits of being retrieved
BELOW_ANY_COSINE = -2


def agreement(task: str, dense: Tensor, compressed: Tensor, labels: Tensor) -> Quality:
    """Compare two models' outputs in the way that suits their task. A row whose label is negative has none."""
    if task == tasks.EMBEDDINGS:
        return _compare_embeddings(dense, compressed)
    if task == tasks.SCORES:
        return _compare_scores(dense, compressed)
    quality = _compare_logits(dense, compressed)
    if task == tasks.TOKENS:
        quality = _with_marked_agreement(quality, dense, compressed)
    return _with_accuracy(quality, dense, compressed, labels)


def _share(hits: Tensor) -> float:
    return hits.float().mean().item()


def _compare_logits(dense: Tensor, compressed: Tensor) -> Quality:
    return Quality(
        kl_divergence=kl_divergence(compressed, dense).item() / len(dense),
        top1_agreement=_share(dense.argmax(1) == compressed.argmax(1)),
    )


def _with_accuracy(quality: Quality, dense: Tensor, compressed: Tensor, labels: Tensor) -> Quality:
    labelled = labels >= 0
    if not labelled.any():
        return quality
    return quality.replace(
        dense_accuracy=_share(dense.argmax(1)[labelled] == labels[labelled]),
        pruned_accuracy=_share(compressed.argmax(1)[labelled] == labels[labelled]),
    )


def _with_marked_agreement(quality: Quality, dense: Tensor, compressed: Tensor) -> Quality:
    """Most tokens have one label, such as O, so a model that gave only that would agree on most."""
    dense_labels = dense.argmax(1)
    compressed_labels = compressed.argmax(1)
    commonest = dense_labels.mode().values
    marked = (dense_labels != commonest) | (compressed_labels != commonest)
    if not marked.any():
        return quality
    return quality.replace(marked_agreement=_share(dense_labels[marked] == compressed_labels[marked]))


def _compare_scores(dense: Tensor, compressed: Tensor) -> Quality:
    # A score is the logit of "relevant", against 0 for "irrelevant".
    quality = _compare_logits(functional.pad(dense, (1, 0)), functional.pad(compressed, (1, 0)))
    if len(dense) < 2:
        return quality
    ranks = torch.cat([dense, compressed], 1).argsort(0).argsort(0).float()  # [pairs, 2]
    return quality.replace(rank_correlation=ranks.T.corrcoef()[0, 1].item())


def _compare_embeddings(dense: Tensor, compressed: Tensor) -> Quality:
    dense = functional.normalize(dense)
    compressed = functional.normalize(compressed)
    dense_logits = _retrieval_logits(dense)
    compressed_logits = _retrieval_logits(compressed)
    quality = _compare_logits(dense_logits, compressed_logits)
    quality = quality.replace(cosine=(dense * compressed).sum(1).mean().item())
    count = min(NEIGHBOURS, len(dense) - 1)
    if count == 0:
        return quality
    dense_neighbours = dense_logits.topk(count).indices  # [texts, count]
    compressed_neighbours = compressed_logits.topk(count).indices
    shared = (dense_neighbours[:, :, None] == compressed_neighbours[:, None]).any(2)
    return quality.replace(neighbour_overlap=_share(shared))


def _retrieval_logits(embeddings: Tensor) -> Tensor:
    """Score each text as a result for each other one, [texts, texts]."""
    return (embeddings @ embeddings.T).fill_diagonal_(BELOW_ANY_COSINE) / TEMPERATURE
