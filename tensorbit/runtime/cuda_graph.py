"""One sequence's token step as a CUDA graph, which starts its hundreds of kernels with one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import StaticLayer

from tensorbit.models.decoder import Decoder

Step = Callable[[], Tensor]
TOLERANCE = 1e-3  # of the logits' range


def capture(step: Step) -> Step:
    """Runs `step` for real first, so that nothing compiles while it is recorded."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out = step()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def most_capacity(model: Any) -> float:
    """In tokens. A graph cannot route tokens to experts, change its rotary frequencies or slide a window."""
    config = model.config.get_text_config()
    changing = any(word in str(getattr(config, "rope_parameters", "")) for word in ("dynamic", "longrope"))
    routed = any("experts" in name for name, _ in model.named_modules())
    return 0 if changing or routed else getattr(config, "sliding_window", None) or torch.inf


class TokenGraph:
    """Its tensors never move, so the cache has all its room from the start. Raises if it cannot be recorded."""

    @torch.no_grad()
    def __init__(self, decoder: Decoder, capacity: int, token: int, wanted: Tensor) -> None:
        """`decoder` has just taken `token`, and given the logits `wanted`."""
        model, prompt = decoder.network.model, decoder.cache
        self.config, length = model.config, prompt.get_seq_length()
        self.cache, self.token = StaticCache(model.config, capacity), torch.tensor([[token]], device=wanted.device)
        self.cache.layers = [StaticLayer(capacity) for _ in prompt.layers]
        for ours, theirs in zip(self.cache.layers, prompt.layers, strict=True):
            ours.update(theirs.keys, theirs.values)
        self._go_to(length)
        self.replay = capture(lambda: model(self.token, use_cache=True, **{decoder.key: self.cache}).logits[0])
        self._go_to(length - 1)  # another position than was recorded, so one that is fixed in the graph shows
        if not (self(token) - wanted).abs().max() <= TOLERANCE * (wanted.max() - wanted.min()):
            raise RuntimeError("the graph's logits differ from the plain path's")

    def _go_to(self, position: int) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(position)

    def __call__(self, token: int) -> Tensor:
        self.token.fill_(token)
        return self.replay()

    def plain_cache(self, count: int) -> Any:
        """A copy of the first `count` tokens'."""
        cache = DynamicCache(config=self.config)
        for index, layer in enumerate(self.cache.layers):
            cache.update(layer.keys[:, :, :count], layer.values[:, :, :count], index)
        return cache
