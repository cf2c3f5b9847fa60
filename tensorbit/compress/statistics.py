"""Gather the Hessian of every layer from one pass through the dense model, with the loud tokens set apart.

No layer's Hessian depends on how any other is compressed, so they serve every size and every target.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.compress.fisher import Fisher
from tensorbit.compress.hessian import Hessian, factored
from tensorbit.compress.loud_tokens import Kind, token_kinds
from tensorbit.compress.moments import Moments
from tensorbit.compress.passes import BlockPass, inverse_rms
from tensorbit.compress.steps import find_steps
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.models.layers import Layer
from tensorbit.models.network import OUTSIDE, Network, Product
from tensorbit.models.streaming import Stop, Streamer

HEAD_CAUTION = 2.0  # more damping, since a tied head is also read as an embedding, where every column counts alike


class SharedInput(NamedTuple):
    """Layers that read the same input, and its Hessian."""

    layers: list[Layer]
    hessian: Hessian


class _Gatherer:
    """Of one input. Loud tokens are kept as they are, since there are few and they must not be damped."""

    def __init__(self, streamer: Streamer, layers: list[Layer], token_weights: Tensor) -> None:
        self.streamer = streamer
        self.layers = layers
        if not streamer.network.modality.causal:
            # Its runtime may round a whole batch with one scale, so the factors must tame these inputs in any case.
            token_weights = token_weights.clamp(min=1)
        self.loud_scales = token_weights.sqrt().to(streamer.network.device)
        self.moments = Moments(layers[0].shape[1], streamer.network.device, streamer.network.precision)
        self.loud: list[Tensor] = []

    def add(self, batch: slice, inputs: Tensor, token_scales: Tensor | None = None) -> None:
        if not len(inputs):
            return
        kinds = token_kinds(self.streamer, batch, self.layers[0], inputs)
        is_loud = kinds != Kind.ORDINARY
        self.loud.append(inputs[is_loud] * self.loud_scales[kinds[is_loud], None])
        if token_scales is not None and len(token_scales) == len(inputs):
            inputs = inputs * token_scales
        self.moments.add(inputs[~is_loud])

    def result(self, caution: float = 1.0) -> SharedInput | None:
        """None if no ordinary token came."""
        if not self.moments.tokens:
            return None
        return SharedInput(
            self.layers, factored(self.moments.gram(), self.moments.tokens, torch.cat(self.loud), caution)
        )


@torch.no_grad()
def gather_block(streamer: Streamer, block: int, states: Tensor, fisher: Fisher) -> Iterator[SharedInput]:
    """Take the states through a loaded block, in place, and yield the Hessian of each input that a token reached."""
    gatherers: dict[Layer, _Gatherer] = {}
    writers = set()
    for step in find_steps(streamer, block, states[:1]):
        for layers in [[expert] for expert in step.layers] if step.routed else [step.layers]:
            gatherers[layers[0]] = _Gatherer(streamer, layers, fisher.token_weights(layers))
        if step.writes:
            writers.add(step.layers[0])

    def add(batch: slice, token_scales: Tensor, layer: Layer, inputs: Tensor) -> None:
        gatherers[layer].add(batch, inputs, token_scales if layer in writers else None)

    stream = BlockPass(streamer, block, states, remember=False)
    for batch in streamer.batches:
        token_scales = _residual_scales(streamer, batch, states)
        states[batch] = stream.visit(batch, list(gatherers), partial(add, batch, token_scales))
    streamer.require_finite(block, states)
    for layer in list(gatherers):
        if shared := gatherers.pop(layer).result():
            yield shared


def _residual_scales(streamer: Streamer, batch: slice, states: Tensor) -> Tensor:
    """An error that is written to the residual stream counts against that stream's size, since a norm follows."""
    tokens = states[batch, : streamer.length(batch)].flatten(0, 1).to(streamer.network.device)
    scales = inverse_rms(streamer.unpadded(batch, tokens))
    return scales / scales.median()


def head_layer(network: Network) -> Layer | None:
    """The layer that gives a language model's logits."""
    head = network.model.get_output_embeddings() if network.modality.causal else None
    return next((layer for layer in network.layers(OUTSIDE) if layer.module is head), None)


@torch.no_grad()
def gather_head(streamer: Streamer, final: Tensor) -> Iterator[SharedInput]:
    """From the last block's output. A model that writes no text has none."""
    network = streamer.network
    head = head_layer(network)
    if head is None:
        return
    gatherer = _Gatherer(streamer, [head], torch.ones(len(Kind)))
    seen: list[Tensor] = []

    def stop_at(inputs: Tensor) -> Tensor:
        seen.append(inputs)
        raise Stop

    def product(layer: Layer) -> Product:
        return stop_at if layer is head else network.product(layer)

    with network.loaded(OUTSIDE, product):
        for batch in streamer.batches:
            streamer.run_outside(streamer.inputs[batch], final[batch])
            gatherer.add(batch, seen.pop())
    if shared := gatherer.result(HEAD_CAUTION):
        yield shared


def save_statistics(path: Path, inputs: list[SharedInput], marks: dict[str, object]) -> Path:
    arrays: dict[str, Tensor] = {}
    for index, shared in enumerate(inputs):
        arrays |= {f"{index}.{name}": array for name, array in shared.hessian.arrays().items()}
    names = [[layer.name for layer in shared.layers] for shared in inputs]
    return save_arrays(path, arrays, {**marks, "layers": names})


def read_statistics(path: Path, network: Network, part: int) -> list[SharedInput]:
    """Of a block, or of OUTSIDE. On a CPU, the Hessians are mapped and not read."""
    file = Container(path)
    layers = {layer.name: layer for layer in network.layers(part)}
    inputs = []
    for index, names in enumerate(file.provenance["layers"]):
        arrays = {}
        for name, entry in file.entries.items():
            if name.startswith(f"{index}."):
                arrays[name.partition(".")[2]] = to_torch(file.read(name), entry.dtype).to(network.device)
        inputs.append(SharedInput([layers[name] for name in names], Hessian(**arrays)))
    return inputs
