"""Recall and mean reciprocal rank (MRR) of both models, on searches whose right passages are known."""

import torch
from torch import Tensor
from torch.nn import functional

from tensorbit.evaluate.agreement import standard_error
from tensorbit.evaluate.results import Paired, Retrieval
from tensorbit.provenance import Search

TOP = 10  # the second depth at which recall is given


def retrieval(searches: list[Search], dense: Tensor, compressed: Tensor) -> Retrieval:
    """Each model gives a row for each sample: an embedding, or a reranker's score."""
    dense_ranks = _ranks(searches, dense)
    ranks = _ranks(searches, compressed)
    first = searches[0]
    candidates = len(dense) - len(searches) if first.query is not None else len(first.relevant) + len(first.rivals)
    result = Retrieval(
        queries=len(searches),
        candidates=candidates,
        recall_at_1=_paired(dense_ranks <= 1, ranks <= 1),
        mrr=_paired(1 / dense_ranks, 1 / ranks),
    )
    return result.replace(recall_at_10=_paired(dense_ranks <= TOP, ranks <= TOP)) if candidates > TOP else result


def _ranks(searches: list[Search], outputs: Tensor) -> Tensor:
    """Of each query's best right passage, from 1. A tie counts against it, or equal scores would find everything."""
    vectors = functional.normalize(outputs)
    is_passage = torch.ones(len(outputs), dtype=torch.bool)
    is_passage[[search.query for search in searches if search.query is not None]] = False
    ranks = []
    for search in searches:
        if search.query is None:
            scores = outputs[:, 0]
            rival_scores = scores[search.rivals]
        else:
            scores = vectors @ vectors[search.query]
            is_rival = is_passage.clone()
            is_rival[search.relevant] = False
            rival_scores = scores[is_rival]
        ranks.append(1 + int((rival_scores >= scores[search.relevant].max()).sum()))
    return torch.tensor(ranks)


def _paired(dense: Tensor, compressed: Tensor) -> Paired:
    dense = dense.float()
    compressed = compressed.float()
    return Paired(
        dense=dense.mean().item(), compressed=compressed.mean().item(), error=standard_error(dense - compressed)
    )
