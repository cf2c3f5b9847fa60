"""The engine for any architecture and any device: transformers' forward pass with products from packed weights."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tensorbit.encodings import Dense, Encoded, Entry, Integer
from tensorbit.errors import first_line, warn
from tensorbit.formats.store import Store
from tensorbit.models.decoder import Decoder
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.residency import token_bytes
from tensorbit.runtime.cuda_graph import TokenGraph, max_graph_tokens
from tensorbit.runtime.engine import SequenceInput
from tensorbit.runtime.outliers import banded_factors, is_loud

GRAPH_TOKENS = 16  # fewer to come do not repay the recording
ATTENTION_LAYERS = DynamicLayer, DynamicSlidingWindowLayer  # other layers of a cache hold a recurrent state


@dataclass
class GenericCache:
    """One sequence's KV cache, as transformers keeps it."""

    decoder: Decoder
    size: int
    capacity: int
    tokens: list[int] = field(default_factory=list)
    long_rope: bool = False  # whether its keys have LongRoPE's second set of frequencies
    graph: TokenGraph | None = None  # which then holds the keys and values

    def reusable_prefix(self, count: int) -> int:
        if not getattr(self.decoder.network.model.config, "is_causal", True):  # its keys have seen what came after
            return 0
        if self.decoder.cache is None:
            return count if self.graph else 0
        # A sliding window or a recurrent state cannot go back.
        return count if count == len(self.tokens) or self.holds_only(DynamicLayer) else 0

    def holds_only(self, *kinds: type) -> bool:
        layers = getattr(self.decoder.cache, "layers", None)
        return layers is not None and all(type(layer) in kinds for layer in layers)


@torch.no_grad()
def _norm_gains(model: nn.Module) -> dict[nn.Module, np.ndarray]:
    """Measure by how much each loaded norm scales each channel. Some add 1 to their weight, and some have a bias."""
    gains: dict[nn.Module, np.ndarray] = {}
    for module in model.modules():
        weight = module._parameters.get("weight")
        if "Norm" in type(module).__name__ and type(weight) is Tensor and weight.ndim == 1:
            signs = torch.ones_like(weight)[None, None]
            signs[..., ::2] = -1
            with suppress(RuntimeError, TypeError, ValueError, AttributeError):  # one that takes other inputs
                gains[module] = ((module(signs) - module(-signs)) / 2).reshape(len(weight)).cpu().numpy()
    return gains


class GenericEngine:
    """Runs the sequences of a step one after another."""

    joins_sequences = False
    in_lockstep = False

    def __init__(self, store: Store, device: torch.device, threads: int) -> None:
        store.keep_mapped()
        self.network = Network(store, device)
        self.threads = threads
        self.graphs = device.type == "cuda"
        self._encoded: dict[str, Encoded] = {}
        for part in range(OUTSIDE, len(self.network.blocks)):
            self.network.load(part, self._layer_product)
        self._latest_gains: dict[int, np.ndarray] = {}  # of the norm of each width that ran last
        if any(entry.bits for entry in store.entries.values()):
            self._watch_loud_norms()

        config = self.network.model.config.get_text_config()
        self.context = self.network.context
        self.batch = self.context
        self.vocabulary = getattr(config, "vocab_size", 0)
        rope = getattr(config, "rope_parameters", None) or {}
        self._short_context = self.context
        if rope.get("rope_type") == "longrope":
            self._short_context = rope["original_max_position_embeddings"]

    def _watch_loud_norms(self) -> None:
        """Only a forward pass tells which norm a layer follows, so each then chooses its product when it first runs."""
        norms = _norm_gains(self.network.model)
        if not any(is_loud(gains) for gains in norms.values()):
            return

        def remember(norm: nn.Module, *_: object) -> None:
            self._latest_gains[len(norms[norm])] = norms[norm]

        for norm in norms:
            norm.register_forward_hook(remember)
        for layer in (*self.network.layers(OUTSIDE), *self.network.block_layers()):
            layer.product = partial(self._first_product, layer)

    def _first_product(self, layer: Layer, inputs: Tensor) -> Tensor:
        layer.product = self._layer_product(layer, self._latest_gains.get(layer.shape[1]))
        return layer.product(inputs)

    def _layer_product(self, layer: Layer, norm_gains: np.ndarray | None = None) -> Product:
        products = [self._tensor_product(name, layer, norm_gains) for name in layer.sources]

        def product(inputs: Tensor) -> Tensor:
            outputs = [multiply(inputs.contiguous()) for multiply in products]
            joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
            return joined if layer.bias is None else joined + layer.bias

        return product

    def _tensor_product(self, name: str, layer: Layer, norm_gains: np.ndarray | None) -> Product:
        """Return the product with the rows that one stored tensor gives a layer."""
        store = self.network.store
        if layer.transposed and not store.entries[name].transposed:  # stored as its source has it: by columns
            entry = Entry(layer.shape, store.entries[name].dtype)
            return Dense.encode(entry, self.network.matrix(layer)).product(0, layer.shape[0], self.threads)
        if name not in self._encoded:
            self._encoded[name] = store.encoded(name).to(self.network.device)
        rows = layer.shape[0] // len(layer.sources)
        first = (layer.slot or 0) * rows
        encoded = self._encoded[name]
        if norm_gains is None or not isinstance(encoded, Integer):
            return encoded.product(first, first + rows, self.threads)
        terms = []
        for factors in banded_factors(encoded.blobs["factors"].cpu().numpy(), norm_gains):
            band = replace(encoded, blobs=encoded.blobs | {"factors": factors}).to(self.network.device)
            terms.append(band.product(first, first + rows, self.threads))
        return lambda inputs: reduce(torch.add, (multiply(inputs) for multiply in terms))

    @cached_property
    def _token_bytes(self) -> int:
        return token_bytes(self.network)

    def cache_size(self, capacity: int) -> int:
        return capacity * self._token_bytes

    def cache(self, capacity: int, donor: GenericCache | None = None, count: int = 0) -> GenericCache:
        cache = GenericCache(Decoder(self.network), self.cache_size(capacity), capacity)
        if not (donor and count):
            return cache
        cache.tokens = donor.tokens[:count]
        if donor.graph:
            cache.decoder.cache = donor.graph.dynamic_cache(count)
        else:
            cache.decoder.cache = deepcopy(donor.decoder.cache)
            cache.long_rope = donor.long_rope
            if count < len(donor.tokens):
                cache.decoder.cache.crop(count - len(donor.tokens))
        return cache

    def step(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
        return [self._forward(feed.cache, feed.tokens, feed.logits_to_keep) for feed in feeds]

    def _forward(self, cache: GenericCache, tokens: list[int], logits_to_keep: int) -> np.ndarray:
        sequence = cache.tokens + tokens
        cache.tokens = []  # an error leaves nothing to lend
        if cache.graph:
            logits = torch.cat([cache.graph(token).cpu() for token in tokens])
            cache.tokens = sequence
            return logits[len(logits) - logits_to_keep :].numpy()

        long_rope = len(sequence) > self._short_context
        if long_rope != cache.long_rope:  # every key changes, so start again
            cache.decoder = Decoder(self.network)
            cache.long_rope = long_rope
            tokens = sequence
        # Recurrent layers go on from a state only a token at a time.
        recurrent = cache.decoder.cache is not None and not cache.holds_only(*ATTENTION_LAYERS)
        chunks = torch.tensor([tokens]).split(1 if recurrent else len(tokens), 1)
        logits = torch.cat([cache.decoder.logits(chunk, max(logits_to_keep, 1))[0] for chunk in chunks])
        cache.tokens = sequence
        if self.graphs and len(tokens) == 1 and cache.capacity - len(sequence) >= GRAPH_TOKENS:
            self._record_graph(cache, logits)
        return logits[len(logits) - logits_to_keep :].cpu().numpy()

    @cached_property
    def _max_graph_tokens(self) -> float:
        return max_graph_tokens(self.network.model)

    def _record_graph(self, cache: GenericCache, logits: Tensor) -> None:
        if cache.capacity > self._max_graph_tokens or not cache.holds_only(*ATTENTION_LAYERS):
            return
        try:
            cache.graph = TokenGraph(cache.decoder, cache.capacity, cache.tokens[-1], logits)
            cache.decoder.cache = None
        except Exception as error:
            self.graphs = False
            warn(f"The token step cannot be a CUDA graph, so it is slower: {first_line(error)}")

    @torch.no_grad()
    def predict(self, samples: Tensor) -> np.ndarray:
        """Return the rows of output of a model that does not generate."""
        modality = self.network.modality
        samples = samples.to(self.network.device)
        output = self.network.model(**modality.arguments(samples))
        return modality.rows(output, samples).cpu().numpy()
