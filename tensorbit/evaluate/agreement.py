"""The measures of models that write no text. `dense` and `compressed` hold a row of output for each prediction."""

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.evaluate.results import Quality
from tensorbit.models import tasks
from tensorbit.models.modality import Modality, kl_divergence, yes_or_no

NEIGHBOURS = 10
TEMPERATURE = 0.05  # turns cosines into the logits of being retrieved
BELOW_ANY_COSINE = -2


def agreement(modality: Modality, dense: Tensor, compressed: Tensor, labels: Tensor) -> Quality:
    """Compare two models' outputs in the way that suits their task. A row whose label is negative has none."""
    task = modality.task
    if modality.multi_label:
        return _compare_label_sets(dense, compressed)
    if task == tasks.EMBEDDINGS:
        return _compare_embeddings(dense, compressed)
    if task == tasks.SCORES:
        return _compare_scores(dense, compressed)
    quality = _compare_logits(dense, compressed)
    if task == tasks.TOKENS:
        quality = _with_marked_agreement(quality, dense, compressed)
    return _with_accuracy(quality, dense, compressed, labels)


def standard_error(values: Tensor) -> float:
    """Of their mean."""
    return values.float().std(correction=0).item() / len(values) ** 0.5


def _with_mean(quality: Quality, field: str, values: Tensor) -> Quality:
    """Set a measure that is the mean of a value for each prediction."""
    errors = quality.standard_errors | {field: standard_error(values)}
    return quality.replace(**{field: values.float().mean().item()}, standard_errors=errors)


def _compare_logits(dense: Tensor, compressed: Tensor) -> Quality:
    dense_log = dense.float().log_softmax(1)
    row_divergences = (dense_log.exp() * (dense_log - compressed.float().log_softmax(1))).sum(1)
    same_label = dense.argmax(1) == compressed.argmax(1)
    return Quality(
        kl_divergence=kl_divergence(compressed, dense).item() / len(dense),
        kl_error=standard_error(row_divergences),
        top1_agreement=same_label.float().mean().item(),
        standard_errors={"top1_agreement": standard_error(same_label)},
    )


def _with_accuracy(quality: Quality, dense: Tensor, compressed: Tensor, labels: Tensor) -> Quality:
    labelled = labels >= 0
    if not labelled.any():
        return quality
    dense_right = (dense.argmax(1) == labels)[labelled].float()
    compressed_right = (compressed.argmax(1) == labels)[labelled].float()
    return quality.replace(
        dense_accuracy=dense_right.mean().item(),
        pruned_accuracy=compressed_right.mean().item(),
        standard_errors=quality.standard_errors | {"pruned_accuracy": standard_error(dense_right - compressed_right)},
    )


def _with_marked_agreement(quality: Quality, dense: Tensor, compressed: Tensor) -> Quality:
    """Most tokens have one label, such as O, so a model that gave only that would agree on most."""
    dense_labels = dense.argmax(1)
    compressed_labels = compressed.argmax(1)
    commonest = dense_labels.mode().values
    marked = (dense_labels != commonest) | (compressed_labels != commonest)
    if not marked.any():
        return quality
    return _with_mean(quality, "marked_agreement", dense_labels[marked] == compressed_labels[marked])


def _compare_label_sets(dense: Tensor, compressed: Tensor) -> Quality:
    """Each label holds or not, apart from the others. Two models agree on a sample if all its labels are the same."""
    divergence = kl_divergence(yes_or_no(compressed), yes_or_no(dense)).item() / len(dense)
    quality = Quality(kl_divergence=divergence, top1_agreement=0.0)
    return _with_mean(quality, "top1_agreement", ((dense > 0) == (compressed > 0)).all(1))


def _compare_scores(dense: Tensor, compressed: Tensor) -> Quality:
    quality = _compare_logits(yes_or_no(dense), yes_or_no(compressed))  # relevant, or not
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
    quality = _with_mean(quality, "cosine", (dense * compressed).sum(1))
    count = min(NEIGHBOURS, len(dense) - 1)
    if count == 0:
        return quality
    dense_neighbours = dense_logits.topk(count).indices  # [texts, count]
    compressed_neighbours = compressed_logits.topk(count).indices
    shared = (dense_neighbours[:, :, None] == compressed_neighbours[:, None]).any(2)
    return _with_mean(quality, "neighbour_overlap", shared.float().mean(1))


def _retrieval_logits(embeddings: Tensor) -> Tensor:
    """Score each text as a result for each other one, [texts, texts]."""
    return (embeddings @ embeddings.T).fill_diagonal_(BELOW_ANY_COSINE) / TEMPERATURE
