"""Turn pairs of a query and its passage into searches, by which an embedding model or a reranker is judged."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorbit.data.encoder_inputs import Encoder, EncoderInput, padded
from tensorbit.data.shapes import Document
from tensorbit.data.spread import spread
from tensorbit.models import tasks
from tensorbit.provenance import Search

LEAST_PASSAGES = 2
# A reranker reads each query once with each candidate, so it gets fewer of both.
RERANKED_RIVALS = 7
PAIRS_FOR_A_RERANKED_QUERY = 4
LEAST_RERANKED_QUERIES = 64
NO_SEARCH = {"sentence1", "premise"}  # columns that start a pair of another kind
RELEVANT_LABELS = {"none", "1", "1.0", "true"}


class Searches(NamedTuple):
    samples: np.ndarray  # padded documents, longest first
    searches: list[Search]  # which name rows of them


def find_searches(documents: list[Document], encoder: Encoder, length: int) -> Searches | None:
    """None unless the documents are pairs. A pair whose label is not 1 only adds its passage to the rivals."""
    pairs = [document for document in documents if _is_query_and_passage(document)]
    passages = list(dict.fromkeys(document.texts[1] for document in pairs))
    relevant: dict[str, set[str]] = defaultdict(set)
    for document in pairs:
        if str(document.label).lower() in RELEVANT_LABELS:
            relevant[document.texts[0]].add(document.texts[1])
    if not relevant or len(passages) < LEAST_PASSAGES:
        return None
    if encoder.task == tasks.EMBEDDINGS:
        return _among_all_passages(relevant, passages, encoder, length)
    if encoder.task == tasks.SCORES:
        return _among_near_passages(relevant, passages, encoder, length)
    return None


def _is_query_and_passage(document: Document) -> bool:
    is_pair = len(document.texts) == 2 and all(text.strip() for text in document.texts)
    return is_pair and document.columns[0].strip().lower() not in NO_SEARCH


def _tokenized(inputs: list[EncoderInput], encoder: Encoder, length: int) -> tuple[np.ndarray, list[int]]:
    """The samples, and the row of each input among them."""
    encodings = encoder.encode(inputs, length)
    order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
    return padded([(encodings[index].ids, encodings[index].type_ids) for index in order]), order.argsort().tolist()


def _among_all_passages(relevant: dict[str, set[str]], passages: list[str], encoder: Encoder, length: int) -> Searches:
    samples, rows = _tokenized([*passages, *relevant], encoder, length)
    passage_rows = dict(zip(passages, rows, strict=False))
    searches = [
        Search(query=row, relevant=sorted(passage_rows[passage] for passage in wanted))
        for row, wanted in zip(rows[len(passages) :], relevant.values(), strict=True)
    ]
    return Searches(samples, searches)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _among_near_passages(relevant: dict[str, set[str]], passages: list[str], encoder: Encoder, length: int) -> Searches:
    """The rivals are those that share most words with the query, as a first search would find them."""
    passage_words = {passage: _words(passage) for passage in passages}
    count = max(LEAST_RERANKED_QUERIES, len(relevant) // PAIRS_FOR_A_RERANKED_QUERY)
    queries = spread(list(relevant), count)
    rivals = {}
    for query in queries:
        query_words = _words(query)
        shared = {
            text: len(query_words & words) for text, words in passage_words.items() if text not in relevant[query]
        }
        rivals[query] = sorted(shared, key=shared.__getitem__, reverse=True)[:RERANKED_RIVALS]
    inputs = [(query, passage) for query in queries for passage in (*sorted(relevant[query]), *rivals[query])]
    samples, rows = _tokenized([*inputs], encoder, length)
    row_of = dict(zip(inputs, rows, strict=True))
    searches = [
        Search(
            relevant=sorted(row_of[query, passage] for passage in relevant[query]),
            rivals=[row_of[query, passage] for passage in rivals[query]],
        )
        for query in queries
    ]
    return Searches(samples, searches)
