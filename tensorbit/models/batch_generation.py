"""Many sequences that advance a token at a time in one batch, so the weights are read once for all of them.

All rows have the same length at every step, so nothing is padded or masked, and any architecture works.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.machine import release_freed_pages
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network

CHUNK = 256  # a token is drawn in two steps, since a running sum over the whole vocabulary is slow
DRAWN_AT_ONCE = 16  # rows, whose logits then stay in the cache
IDLE_SHARE = 0.2  # the share of finished rows at which the batch shrinks


@dataclass(frozen=True)
class SampleToken:
    """Asks the model for the next token."""

    temperature: float  # 0 takes the likeliest
    top_k: int = 0  # 0 keeps all


# One row. It yields each token that it feeds, or a SampleToken, which is answered with a token that it may then feed.
BatchRow = Generator[int | SampleToken, int, None]


def generate_batch(
    network: Network,
    prefix: Sequence[int],
    scripts: Sequence[BatchRow],
    capacity: int,
    seed: int = 0,
    on_step: Callable[[], object] | None = None,
) -> None:
    """Run each row to its end, or to `capacity` tokens. All follow `prefix`, which is computed once."""
    # Earlier batches' KV caches left holes in the heap, and this batch's cache seldom fits into them.
    release_freed_pages()
    decoder = Decoder(network)
    random = torch.Generator().manual_seed(seed)
    rows = list(scripts)
    logits = decoder(torch.tensor([list(prefix)])).expand(len(rows), -1)
    decoder.select([0] * len(rows), capacity)
    requests = [next(row, None) for row in rows]  # what each row has yielded, or None once it has ended
    for position in range(len(prefix), capacity + 1):
        for index, token in _sample_rows(logits, requests, random, network):
            requests[index] = _resume(rows[index], token)
        tokens = [request or 0 for request in requests]  # a row that has ended feeds any token
        requests = [None if request is None else next(row, None) for row, request in zip(rows, requests, strict=True)]
        live = [index for index, request in enumerate(requests) if request is not None]
        if not live or position == capacity:
            return
        if len(live) <= (1 - IDLE_SHARE) * len(rows):
            decoder.select(live, capacity)
            rows = [rows[index] for index in live]
            tokens = [tokens[index] for index in live]
            requests = [requests[index] for index in live]
        logits = decoder(torch.tensor(tokens)[:, None])
        if on_step:
            on_step()


def _resume(row: BatchRow, token: int) -> int | SampleToken | None:
    try:
        return row.send(token)
    except StopIteration:
        return None


def _sample_rows(
    logits: Tensor, requests: list[int | SampleToken | None], random: torch.Generator, network: Network
) -> list[tuple[int, int]]:
    """Return the index of each row that asks for a token, and its token. Rows that ask alike are drawn together."""
    groups: dict[SampleToken, list[int]] = {}
    for index, request in enumerate(requests):
        if isinstance(request, SampleToken):
            groups.setdefault(request, []).append(index)
    sampled: list[tuple[int, int]] = []
    for sampling, group in groups.items():
        for start in range(0, len(group), DRAWN_AT_ONCE):
            indexes = group[start : start + DRAWN_AT_ONCE]
            tokens = _sample(logits[torch.tensor(indexes)], sampling, random, network)
            sampled += zip(indexes, tokens, strict=True)
    return sampled


def _sample(logits: Tensor, sampling: SampleToken, random: torch.Generator, network: Network) -> list[int]:
    chunks = _in_chunks(logits)  # [rows, chunks, CHUNK]
    chunk_max = chunks.amax(-1)
    row_max = chunk_max.amax(-1)
    if not row_max.isfinite().all():
        network.require_finite()
        raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
    rows = torch.arange(len(logits), device=logits.device)
    if not sampling.temperature:
        chunk = chunk_max.argmax(-1)
        return (CHUNK * chunk + chunks[rows, chunk].argmax(-1)).tolist()
    if 0 < sampling.top_k < logits.shape[1]:
        values, tokens = logits.topk(sampling.top_k)
        return tokens[rows, _draw((values / sampling.temperature).softmax(-1), random)].tolist()
    weights = chunks.sub_(row_max[:, None, None]).div_(sampling.temperature).exp_()
    chunk = _draw(weights.sum(-1), random)
    return (CHUNK * chunk + _draw(weights[rows, chunk], random)).tolist()


def _in_chunks(logits: Tensor) -> Tensor:
    if padding := -logits.shape[1] % CHUNK:
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    return logits.unflatten(1, (-1, CHUNK))


def _draw(weights: Tensor, random: torch.Generator) -> Tensor:
    """Draw an index from each row, in proportion to its weights."""
    mass = weights.cumsum(-1)
    uniform = 1 - torch.rand(len(mass), 1, generator=random).to(mass.device)  # above 0, so a weight of 0 never wins
    return torch.searchsorted(mass, uniform * mass[:, -1:])[:, 0]
