"""Which layers are pruned, and why the others stay dense."""

from collections.abc import Mapping, Sequence

from tensorbit.compress.globs import matches, require_matches
from tensorbit.dtypes import PACKABLE
from tensorbit.errors import TensorbitError
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.pattern import Pattern


def dense_reasons(
    network: Network,
    pattern: Pattern,
    ignore: Sequence[str],
    keep: float = 0.0,
    harm: Mapping[str, float] | None = None,
) -> dict[Layer, str]:
    """The block layers that stay dense. `harm` is what pruning costs, by first source, for the share `keep`."""
    layers, entries = network.block_layers(), network.store.entries
    require_matches(ignore, [*entries, *network.sources])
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
