"""Any architecture, and any device: transformers' forward pass with products from packed weights."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tensorbit.encodings import Dense, Encoded, Entry
from tensorbit.errors import first_line, warn
from tensorbit.formats.store import Store
from tensorbit.models.decoder import Decoder
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.residency import token_bytes
from tensorbit.runtime.cuda_graph import TokenGraph, most_capacity
from tensorbit.runtime.engine import Feed

GRAPH_TOKENS = 16  # fewer to come do not repay the recording


@dataclass
class Past:
    """One sequence's cache, as transformers keeps it."""

    decoder: Decoder
    size: int
    capacity: int
    tokens: list[int] = field(default_factory=list)
    long: bool = False  # whether its keys have LongRoPE's second set of frequencies
    graph: TokenGraph | None = None  # which then holds the keys and values

    def lends(self, count: int) -> int:
        """A sliding window or a recurrent state cannot go back."""
        if self.decoder.cache is None:
            return count if self.graph else 0
        return count if count == len(self.tokens) or self.holds_only(DynamicLayer) else 0

    def holds_only(self, *kinds: type) -> bool:
        return all(type(layer) in kinds for layer in getattr(self.decoder.cache, "layers", [None]))


class GenericEngine:
    """Sequences take turns."""

    def __init__(self, store: Store, device: torch.device, threads: int) -> None:
        store.keep_mapped()
        self.network, self.threads = Network(store, device), threads
        self.graphs = device.type == "cuda"
        self._encoded: dict[str, Encoded] = {}
        for part in range(OUTSIDE, len(self.network.blocks)):
            self.network.load(part, self._product)
        self.context = self.batch = self.network.context
        config = self.network.model.config.get_text_config()
        self.vocabulary = getattr(config, "vocab_size", 0)
        rope = getattr(config, "rope_parameters", None) or {}
        self._short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else self.context

    def _product(self, layer: Layer) -> Product:
        pieces = [self._piece(name, layer) for name in layer.sources]

        def product(inputs: Tensor) -> Tensor:
            outputs = [piece(inputs.contiguous()) for piece in pieces]
            out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
            return out if layer.bias is None else out + layer.bias

        return product

    def _piece(self, name: str, layer: Layer) -> Product:
        """The product with the rows that one stored tensor gives a layer."""
        store = self.network.store
        if layer.transposed and not store.entries[name].transposed:  # stored as its source has it: by columns
            entry = Entry(layer.shape, store.entries[name].dtype)
            return Dense.encode(entry, self.network.matrix(layer)).product(0, layer.shape[0], self.threads)
        if name not in self._encoded:
            self._encoded[name] = store.encoded(name).to(self.network.device)
        rows = layer.shape[0] // len(layer.sources)
        first = (layer.slot or 0) * rows
        return self._encoded[name].product(first, first + rows, self.threads)

    @cached_property
    def _token_bytes(self) -> int:
        return token_bytes(self.network)

    def cache_size(self, capacity: int) -> int:
        return capacity * self._token_bytes

    def cache(self, capacity: int, donor: Past | None = None, count: int = 0) -> Past:
        past = Past(Decoder(self.network), self.cache_size(capacity), capacity)
        if donor and count and donor.graph:
            past.decoder.cache, past.tokens = donor.graph.plain_cache(count), donor.tokens[:count]
        elif donor and count:
            past.decoder.cache, past.tokens, past.long = deepcopy(donor.decoder.cache), donor.tokens[:count], donor.long
            if count < len(donor.tokens):
                past.decoder.cache.crop(count - len(donor.tokens))
        return past

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        return [self._feed(*feed) for feed in feeds]

    def _feed(self, past: Past, tokens: list[int], wanted: int) -> np.ndarray:
        whole, past.tokens = past.tokens + tokens, []  # an error leaves nothing to lend
        if past.graph:
            logits = torch.cat([past.graph(token).cpu() for token in tokens])
            past.tokens = whole
            return logits[len(logits) - wanted :].numpy()
        if (len(whole) > self._short) != past.long:  # every key changes
            past.decoder, past.long, tokens = Decoder(self.network), not past.long, whole
        # Recurrent layers go on from a state only a token at a time.
        singly = past.decoder.cache is not None and not past.holds_only(DynamicLayer, DynamicSlidingWindowLayer)
        parts = torch.tensor([tokens]).split(1 if singly else len(tokens), 1)
        logits = torch.cat([past.decoder.logits(part, max(wanted, 1))[0] for part in parts])
        past.tokens = whole
        if self.graphs and len(tokens) == 1 and past.capacity - len(whole) >= GRAPH_TOKENS:
            self._record(past, logits)
        return logits[len(logits) - wanted :].cpu().numpy()

    @cached_property
    def _graph_capacity(self) -> float:
        return most_capacity(self.network.model)

    def _record(self, past: Past, logits: Tensor) -> None:
        if past.capacity <= self._graph_capacity and past.holds_only(DynamicLayer, DynamicSlidingWindowLayer):
            try:
                past.graph = TokenGraph(past.decoder, past.capacity, past.tokens[-1], logits)
                past.decoder.cache = None
            except Exception as error:
                self.graphs = False
                warn(f"The token step cannot be a CUDA graph, so it is slower: {first_line(error)}")

    @torch.no_grad()
    def predict(self, samples: Tensor) -> np.ndarray:
        """The rows of output of a model that does not generate."""
        modality, samples = self.network.modality, samples.to(self.network.device)
        return modality.rows(self.network.model(**modality.arguments(samples)), samples).cpu().numpy()
