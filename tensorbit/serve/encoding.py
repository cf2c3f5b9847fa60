"""Answer the routes of a model that writes no text: embeddings, and the ranking of documents."""

import base64
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorbit.models.modality import Embeddings
from tensorbit.runtime import encoders
from tensorbit.runtime.runner import Runner
from tensorbit.serve.limits import APIError
from tensorbit.serve.requests import EmbeddingRequest, EncoderRequest, RerankRequest, as_batch
from tensorbit.serve.shapes import Embedding, EmbeddingBody, Ranked, RerankBody, Usage

Row = tuple[Sequence[int], Sequence[int]]  # a text's tokens, and their types


def answer(
    runner: Runner, request: EncoderRequest, model_name: str, aborted: Callable[[], bool]
) -> EmbeddingBody | RerankBody:
    if isinstance(request, RerankRequest):
        return _rerank(runner, request, model_name, aborted)
    assert isinstance(request, EmbeddingRequest)
    return _embed(runner, request, model_name, aborted)


def _embed(runner: Runner, request: EmbeddingRequest, model_name: str, aborted: Callable[[], bool]) -> EmbeddingBody:
    inputs = as_batch(request.input)
    if texts := [item for item in inputs if isinstance(item, str)]:
        rows = _tokenized(runner, texts, bool(request.truncate))
    else:
        rows = [_given_tokens(runner, item, bool(request.truncate)) for item in inputs if not isinstance(item, str)]
    data = []
    for index, whole in enumerate(_predict(runner, rows, aborted)):
        vector = _shortened(runner, whole, request.dimensions) if request.dimensions else whole
        value = base64.b64encode(vector.data).decode() if request.encoding_format == "base64" else vector.tolist()
        data.append(Embedding(object="embedding", index=index, embedding=value))
    return EmbeddingBody(object="list", model=model_name, data=data, usage=_usage(rows))


def _given_tokens(runner: Runner, ids: list[int], truncate: bool) -> Row:
    """Refuse another tokenizer's ids, which would give vectors that look fine and mean nothing.

    They show by lacking the special tokens, such as [CLS] and [SEP], that this tokenizer puts around every text.
    """
    encoder = runner.encoder
    (sample,) = encoder.encode(["a"])
    text_positions = [position for position, is_special in enumerate(sample.special_tokens_mask) if not is_special]
    before = sample.ids[: text_positions[0]]
    after = sample.ids[text_positions[-1] + 1 :]
    has_marks = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
    if not has_marks or max(ids) >= encoder.config["vocab_size"]:
        message = "`input` holds token ids that this model's tokenizer did not give. Send text."
        raise APIError(400, f"{message} In LangChain, set check_embedding_ctx_length=False.", "input")
    if truncate and len(ids) > encoder.longest:
        ids = ids[: encoder.longest - len(after)] + after
    encoders.require_fit(encoder, [ids])
    return ids, [0] * len(ids)


def _shortened(runner: Runner, vector: np.ndarray, dimensions: int) -> np.ndarray:
    if dimensions > len(vector):
        raise APIError(400, f"`dimensions` is {dimensions}, and the model's vectors have {len(vector)}.", "dimensions")
    modality = runner.generic_engine.network.modality
    assert isinstance(modality, Embeddings)
    start = vector[:dimensions]
    length = np.linalg.norm(start)
    return start / length if modality.pooling.normalize and length else start


def _rerank(runner: Runner, request: RerankRequest, model_name: str, aborted: Callable[[], bool]) -> RerankBody:
    documents = [document if isinstance(document, str) else document.text for document in request.documents]
    rows = _tokenized(runner, [(request.query, document) for document in documents], bool(request.truncate))
    logits = [float(row[0]) for row in _predict(runner, rows, aborted)]
    results = []
    for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: request.top_n]:
        sigmoid = float(np.exp(-np.logaddexp(0, -logits[index])))
        result = Ranked(index=index, relevance_score=sigmoid)
        if request.return_documents:
            result["document"] = {"text": documents[index]}
        results.append(result)
    return RerankBody(model=model_name, results=results, usage=_usage(rows))


def _tokenized(runner: Runner, texts: Sequence[str | tuple[str, str]], truncate: bool) -> list[Row]:
    """One at a time, since a long query would be held once for each document."""
    encodings = (encoders.encode(runner.encoder, [text], truncate)[0] for text in texts)
    return [(encoding.ids, encoding.type_ids) for encoding in encodings]


def _predict(runner: Runner, rows: list[Row], aborted: Callable[[], bool]) -> Iterator[np.ndarray]:
    """Go a batch at a time, for as long as the client waits."""
    for start in range(0, len(rows), encoders.BATCH):
        if aborted():
            return
        yield from encoders.predict(runner.generic_engine, rows[start : start + encoders.BATCH])


def _usage(rows: list[Row]) -> Usage:
    tokens = sum(len(ids) for ids, _ in rows)
    return Usage(prompt_tokens=tokens, total_tokens=tokens)
