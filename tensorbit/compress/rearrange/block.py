"""Rearrange one block: gather its statistics, find each site's new weights, and keep those that pass a check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.compress.moments import Moments
from tensorbit.compress.rearrange.neurons import find_order, reordered_rows
from tensorbit.compress.rearrange.saliency import LayerStatistics, inverse_hessian
from tensorbit.compress.rearrange.sites import Neurons, Site, ValueHeads, find_sites
from tensorbit.compress.rearrange.value_heads import Projection, find_mixing, mixed_rows, unmixed_columns
from tensorbit.compress.sensitivity import backward
from tensorbit.compress.steps import find_steps
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.planning.form import Form

DAMPING = 0.3
# By how much of its size an output may move. On a GPU, attention rounds its values to 16 bits.
TOLERANCE = 1e-3
GPU_TOLERANCE = 3e-2
DIFFERS = "not rearranged, since the block would compute something else"
NO_SITE = "not rearranged, since neither value heads nor an MLP were found in the block"


class Parameters(NamedTuple):
    """Of a layer, in fp32."""

    weight: Tensor
    bias: Tensor | None


@dataclass
class Rearranged:
    layers: set[Layer] = field(default_factory=set)
    notes: dict[Layer, str] = field(default_factory=dict)  # for layers that were left as they were


@dataclass(frozen=True)
class Sample:
    """Some calibration windows at a block: the states at its input, and the loss's gradients at its output."""

    windows: Sequence[int]
    states: Tensor  # of all the windows
    gradients: Tensor  # of those in `windows`


@torch.no_grad()
def rearrange(
    streamer: Streamer, block: int, forms: Mapping[Layer, Form], sample: Sample, seed: int
) -> tuple[Rearranged, dict[str, Tensor]]:
    """Return what was done, and the new values of the source's tensors. The block must be loaded.

    A layer that is not in `forms` keeps its every bit.
    """
    network = streamer.network
    pruned = [layer for layer, form in forms.items() if form.pattern]
    if not pruned:
        return Rearranged(), {}
    steps = find_steps(streamer, block, sample.states[:1])
    all_sites = find_sites(steps, network.model.config.get_text_config())
    if not all_sites:
        return Rearranged(notes=dict.fromkeys(pruned, NO_SITE)), {}
    sites = [site for site in all_sites if _can_gain(site, forms)]
    if not sites:
        return Rearranged(), {}
    result = Rearranged()
    tensors: dict[str, Tensor] = {}
    statistics = _gather(streamer, block, sites, sample)
    for site in sites:
        if isinstance(site, ValueHeads):
            changed = _mix(network, site, forms, statistics, seed + block)
        else:
            changed = _reorder(network, site, forms[site.reader], statistics[site.reader], seed + block)
        if _computes_the_same(streamer, block, site.reader, changed, sample.states[:1]):
            result.layers.update(changed)
            tensors |= _as_stored(network, changed)
        else:
            result.notes |= dict.fromkeys(changed, DIFFERS)
    return result, tensors


def _as_stored(network: Network, parameters: Mapping[Layer, Parameters]) -> dict[str, Tensor]:
    tensors = {}
    for layer, (weight, bias) in parameters.items():
        for name, rows in zip(layer.sources, weight.chunk(len(layer.sources)), strict=True):
            tensors[name] = rows.T if layer.transposed else rows
        if bias is not None:
            names = network.sources[f"{layer.name}.bias"]
            tensors |= zip(names, bias.chunk(len(names)), strict=True)
    return tensors


def _can_gain(site: Site, forms: Mapping[Layer, Form]) -> bool:
    """Layers that are only rounded gain nothing that can be measured."""
    if not all(layer in forms for layer in (*site.writers, site.reader)):
        return False
    helped = (site.writer, site.reader) if isinstance(site, ValueHeads) else (site.reader,)
    return any(forms[layer].pattern for layer in helped)


def _gather(streamer: Streamer, block: int, sites: list[Site], sample: Sample) -> dict[Layer, LayerStatistics]:
    network = streamer.network
    value_writers = {site.writer: site for site in sites if isinstance(site, ValueHeads)}
    layers = [*value_writers, *(site.reader for site in sites)]
    moments = {layer: Moments(layer.shape[1], network.device, torch.float32) for layer in layers}
    fisher = {layer: torch.zeros((), device=network.device) for layer in layers}
    first_token = 1 if network.modality.causal else 0  # it would outweigh the rest of a text

    def add(layer: Layer, inputs: Tensor, gradient: Tensor) -> None:
        if layer not in moments:
            return
        moments[layer].add(inputs[first_token:])
        gradient = gradient[first_token:]
        if site := value_writers.get(layer):
            by_head = gradient[:, site.rows].unflatten(1, (site.heads, site.width))
            fisher[layer] = fisher[layer] + torch.einsum("thi,thj->hij", by_head, by_head)
        else:
            fisher[layer] = fisher[layer] + gradient.square().sum(0)

    for window, gradient in zip(sample.windows, sample.gradients, strict=True):
        backward(streamer, block, window, sample.states[window], gradient, add)
    return {layer: LayerStatistics(moments[layer].gram(), fisher[layer]) for layer in layers}


def _original(network: Network, layer: Layer) -> Parameters:
    return Parameters(network.matrix(layer).to(torch.float32, copy=True), layer.bias)


def _mix(
    network: Network,
    site: ValueHeads,
    forms: Mapping[Layer, Form],
    statistics: Mapping[Layer, LayerStatistics],
    seed: int,
) -> dict[Layer, Parameters]:
    weight, bias = _original(network, site.writer)
    output = _original(network, site.reader)
    mixing = find_mixing(
        Projection(weight[site.rows], statistics[site.writer], forms[site.writer]),
        Projection(output.weight, statistics[site.reader], forms[site.reader]),
        DAMPING,
        seed,
    )
    weight[site.rows] = mixed_rows(mixing, weight[site.rows])
    if bias is not None:
        bias = bias.clone()
        bias[site.rows] = mixed_rows(mixing, bias[site.rows])
    unmixed = unmixed_columns(torch.linalg.inv(mixing), output.weight)
    return {site.writer: Parameters(weight, bias), site.reader: output._replace(weight=unmixed)}


def _reorder(
    network: Network, site: Neurons, form: Form, statistics: LayerStatistics, seed: int
) -> dict[Layer, Parameters]:
    assert form.pattern is not None
    last = _original(network, site.reader)
    column_costs = 1 / inverse_hessian(statistics.gram, DAMPING).diagonal()
    order = find_order(last.weight.square() * statistics.fisher[:, None] * column_costs, form.pattern, seed)
    changed = {site.reader: last._replace(weight=last.weight[:, order])}
    for layer in site.writers:
        weight, bias = _original(network, layer)
        changed[layer] = Parameters(
            reordered_rows(order, weight), None if bias is None else reordered_rows(order, bias)
        )
    return changed


def _computes_the_same(
    streamer: Streamer, block: int, reader: Layer, changed: Mapping[Layer, Parameters], states: Tensor
) -> bool:
    """Compare the reader's output, where a fault is plainest, and the block's, which shows any other path."""
    network = streamer.network
    originals = {layer: _original(network, layer) for layer in network.layers(block) if not layer.routed}
    expected = _outputs(streamer, block, reader, originals, states)
    actual = _outputs(streamer, block, reader, originals | dict(changed), states)
    tolerance = TOLERANCE if network.device.type == "cpu" else GPU_TOLERANCE

    def agree(before: Tensor, after: Tensor) -> bool:
        moves = (after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)
        return bool(moves.isfinite().all() and moves.median() <= tolerance)  # a router may tip for a single token

    return all(agree(before, after) for before, after in zip(expected, actual, strict=True))


def _outputs(
    streamer: Streamer, block: int, reader: Layer, parameters: Mapping[Layer, Parameters], states: Tensor
) -> list[Tensor]:
    """Of the reader and of the block, for the first window, with products in fp32."""
    loaded = {layer: layer.product for layer in parameters}
    outputs = []

    def product(layer: Layer, inputs: Tensor) -> Tensor:
        output = linear(inputs, *parameters[layer])
        if layer is reader:
            outputs.append(output.clone())
        return output

    for layer in parameters:
        layer.product = partial(product, layer)
    outputs.append(streamer.call(block, states, slice(0, 1)))
    for layer in parameters:
        layer.product = loaded[layer]
    return outputs
