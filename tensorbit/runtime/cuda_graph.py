"""One sequence's token step as a CUDA graph, which starts its hundreds of kernels with one call."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer

from tensorbit.models.decoder import Decoder

Step = Callable[[], Tensor]
TOLERANCE = 1e-3  # of the logits' range


def capture(step: Step) -> Step:
    """Record `step`, and return a function that replays it."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # so that nothing compiles while it is recorded
    with torch.cuda.graph(graph, stream=stream):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def max_graph_tokens(model: PreTrainedModel) -> float:
    """Return the length of the longest sequence that a graph can run.

    A graph cannot route tokens to experts, change its rotary frequencies or slide a window.
    """
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    has_experts = any("experts" in name for name, _ in model.named_modules())
    if has_experts or "dynamic" in rope or "longrope" in rope:
        return 0
    return getattr(config, "sliding_window", None) or torch.inf


class TokenGraph:
    """A recorded token step. Its tensors must never move, so its KV cache has all its room from the start."""

    @torch.no_grad()
    def __init__(self, decoder: Decoder, capacity: int, token: int, expected: Tensor) -> None:
        """Take over from `decoder`, which has just given the `expected` logits for `token`. Raises if that fails."""
        model = decoder.network.model
        length = decoder.cache.get_seq_length()
        self.config = model.config
        self.token = torch.tensor([[token]], device=expected.device)
        self.cache = StaticCache(model.config, capacity)
        self.cache.layers = [StaticLayer(capacity) for _ in decoder.cache.layers]
        for static, dynamic in zip(self.cache.layers, decoder.cache.layers, strict=True):
            static.update(dynamic.keys, dynamic.values)

        self._seek(length)
        self.replay = capture(lambda: model(self.token, use_cache=True, **{decoder.cache_name: self.cache}).logits[0])
        self._seek(length - 1)  # another position than was recorded, so one that is fixed in the graph shows
        error = (self(token) - expected).abs().max()
        if not error <= TOLERANCE * (expected.max() - expected.min()):  # NaN fails too
            raise RuntimeError("the graph's logits differ from the plain path's")

    def _seek(self, position: int) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(position)

    def __call__(self, token: int) -> Tensor:
        self.token.fill_(token)
        return self.replay()

    def dynamic_cache(self, count: int) -> DynamicCache:
        """Copy the keys and values of the first `count` tokens."""
        cache = DynamicCache(config=self.config)
        for index, layer in enumerate(self.cache.layers):
            cache.update(layer.keys[:, :, :count], layer.values[:, :, :count], index)
        return cache
