"""Which layers are pruned or quantized, and why the others stay dense."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorbit.compress.globs import matches, require_matches
from tensorbit.dtypes import PACKABLE
from tensorbit.encodings import Integer
from tensorbit.errors import TensorbitError
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.models.tasks import IMAGES
from tensorbit.pattern import Pattern


class Form(NamedTuple):
    """What becomes of a layer."""

    pattern: Pattern | None
    bits: int | None = None


def forms(network: Network, pattern: Pattern | None, bits: int | None, dense: Collection[Layer]) -> dict[Layer, Form]:
    """The block layers that change."""
    found = {}
    for layer in network.block_layers():
        suited = all(Integer.suits(network.store.entries[name]) for name in layer.sources)
        found[layer] = Form(None if layer in dense else pattern, bits if suited else None)
    return {layer: form for layer, form in found.items() if any(form)}


def tables(network: Network) -> set[str]:
    """The tensors of a text model's embedding and head."""
    model = network.model
    modules = [] if network.modality.task == IMAGES else [model.get_input_embeddings(), model.get_output_embeddings()]
    names = [f"{name}.weight" for name, module in model.named_modules() if any(module is x for x in modules)]
    found = {source for name in names for source in network.sources.get(name, ())}
    return {name for name in found if Integer.suits(network.store.entries[name])}


def dense_reasons(
    network: Network,
    pattern: Pattern | None,
    ignore: Sequence[str],
    keep: float = 0.0,
    harm: Mapping[str, float] | None = None,
) -> dict[Layer, str]:
    """The block layers that stay dense. `harm` is what pruning costs, by first source, for the share `keep`."""
    layers, entries = network.block_layers(), network.store.entries
    require_matches(ignore, [*entries, *network.sources])
    if pattern is None:
        return {}
    reasons = {}
    for layer in layers:
        names = (layer.parameter, *layer.sources)
        if found := [glob for glob in ignore if any(matches(glob, name) for name in names)]:
            reasons[layer] = f"matches ignore: {found[0]}"
        elif layer.shape[1] % pattern.m:
            reasons[layer] = f"its {layer.shape[1]} inputs do not divide by {pattern.m}"
        elif any(entries[name].dtype not in PACKABLE for name in layer.sources):
            reasons[layer] = f"its type is not one of {', '.join(PACKABLE)}"
    prunable = [layer for layer in layers if layer not in reasons]
    if not prunable:
        cause = f": {layers[0].name} {reasons[layers[0]]}" if layers else ""
        raise TensorbitError(f"No layer of {network.label} can be pruned{cause}. Change `sparsity` or `ignore`.")
    if keep and harm is not None:
        spared = _most_harmed(prunable, harm, keep)
        reasons |= {layer: "keep_dense: among the most harmed" for layer in prunable if layer.sources[0] in spared}
    return reasons


def _most_harmed(layers: list[Layer], harm: Mapping[str, float], share: float) -> set[str]:
    """Fill the budget greedily, by harm per weight. Experts in one tensor go together."""
    counts: dict[str, int] = {}
    for layer in layers:
        counts[layer.sources[0]] = counts.get(layer.sources[0], 0) + layer.count
    budget, chosen = share * sum(counts.values()), set()
    for name in sorted(counts, key=lambda name: -harm.get(name, 0.0) / counts[name]):
        if counts[name] <= budget:
            chosen.add(name)
            budget -= counts[name]
    return chosen
