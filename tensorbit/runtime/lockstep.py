"""The engine for many sequences of any architecture, in one batch of transformers' forward pass.

All rows have the same length at every step, so nothing is padded or masked, and the weights are read once for all.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.machine import release_freed_pages
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network
from tensorbit.models.residency import token_bytes
from tensorbit.models.vocabulary import shared_prefix
from tensorbit.runtime.engine import SequenceInput

IDLE_SHARE = 0.2  # the share of finished rows at which the batch shrinks


@dataclass(eq=False)
class Row:
    """One sequence's place in the batch's KV cache."""

    size: int
    capacity: int
    tokens: list[int] = field(default_factory=list)

    def reusable_prefix(self, count: int) -> int:
        return 0


class LockstepEngine:
    """For one batch of a loaded network."""

    batch = sys.maxsize
    joins_sequences = True
    in_lockstep = True

    def __init__(self, network: Network) -> None:
        # Earlier batches' KV caches left holes in the heap, and this batch's cache seldom fits into them.
        release_freed_pages()
        self.network = network
        self.context = network.context
        self.vocabulary = network.model.config.get_text_config().vocab_size
        self._token_bytes = token_bytes(network)
        self._decoder = Decoder(network)
        self._places: dict[Row, int] = {}  # in the batch, which may hold rows that have finished
        self._capacity = 0

    def cache_size(self, capacity: int) -> int:
        return capacity * self._token_bytes

    def cache(self, capacity: int, donor: None = None, count: int = 0) -> Row:
        return Row(self.cache_size(capacity), capacity)

    def step(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
        """The first step takes the prefix that all the feeds share, and each later one takes a token of each."""
        count, logits = (1, self._next_logits(feeds)) if self._places else self._start(feeds)
        if not logits.amax(-1).isfinite().all():
            self.network.require_finite()
            raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
        by_place = logits.cpu().numpy()
        results = []
        for row, tokens, _ in feeds:
            row.tokens += tokens[:count]
            place = self._places[row]
            results.append(by_place[place : place + 1] if count == len(tokens) else by_place[:0])
        return results

    def _start(self, feeds: Sequence[SequenceInput]) -> tuple[int, Tensor]:
        self._capacity = max(feed.cache.capacity for feed in feeds)
        prefix = shared_prefix([feed.tokens for feed in feeds])
        if prefix:
            logits = self._decoder(torch.tensor([prefix])).repeat(len(feeds), 1)
            self._keep(feeds, [0] * len(feeds))
            return len(prefix), logits
        logits = self._decoder(torch.tensor([feed.tokens[:1] for feed in feeds]))
        self._keep(feeds, range(len(feeds)))
        return 1, logits

    def _next_logits(self, feeds: Sequence[SequenceInput]) -> Tensor:
        if len(feeds) <= (1 - IDLE_SHARE) * len(self._places):
            self._keep(feeds, [self._places[feed.cache] for feed in feeds])
        tokens = [0] * len(self._places)  # a row that has finished feeds any token
        for feed in feeds:
            tokens[self._places[feed.cache]] = feed.tokens[0]
        return self._decoder(torch.tensor(tokens)[:, None])

    def _keep(self, feeds: Sequence[SequenceInput], places: Sequence[int]) -> None:
        """Go on with the rows of these feeds, from these places of the batch so far."""
        self._decoder.select(places, self._capacity)
        self._places = {feed.cache: place for place, feed in enumerate(feeds)}
