"""Put pruned layers into a container, under their source's names, shapes and types."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from tensorbit import kernels
from tensorbit.compress.block import Solved
from tensorbit.dtypes import DTYPES, decode
from tensorbit.encodings import Entry, Sparse
from tensorbit.errors import TensorbitError
from tensorbit.formats.writer import Writer
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.pattern import Packed, Pattern


def _entry(network: Network, name: str, layer: Layer, pattern: Pattern) -> Entry:
    return replace(network.store.entries[name], pattern=pattern, transposed=layer.transposed)


def store_solved(writer: Writer, network: Network, solved: Mapping[Layer, Solved], pattern: Pattern) -> None:
    pieces: dict[str, tuple[Layer, list[torch.Tensor]]] = {}
    for layer in sorted(solved, key=lambda layer: (layer.sources, layer.slot or 0)):
        for name, rows in zip(layer.sources, solved[layer].weight.chunk(len(layer.sources)), strict=True):
            pieces.setdefault(name, (layer, []))[1].append(rows)
    for name, (layer, parts) in pieces.items():
        entry = _entry(network, name, layer, pattern)
        matrix = torch.cat(parts).to(getattr(torch, DTYPES[entry.dtype].torch))
        if any(kernels.check(matrix, pattern, entry.dtype)):  # packing would hide a crowded group
            raise TensorbitError(f"The solver left {name} not finite, or not {pattern}. Raise `damping`.")
        writer.add(name, Sparse.of(entry, kernels.pack(matrix, pattern, entry.dtype)))


def store_by_magnitude(writer: Writer, network: Network, layers: list[Layer], pattern: Pattern) -> dict[Layer, float]:
    """Packing keeps the largest weights, so it is all that this method needs. Returns each layer's error."""
    errors: dict[str, float] = {}
    for layer in layers:
        for name in (name for name in layer.sources if name not in errors):
            entry = _entry(network, name, layer, pattern)
            matrix = entry.to_matrix(network.store.read(name))
            packed = kernels.pack(torch.from_numpy(matrix).to(network.device), pattern, entry.dtype)
            writer.add(name, Sparse.of(entry, packed))
            errors[name] = _weight_error(matrix, packed)
    return {layer: errors[layer.sources[0]] for layer in layers}


def _weight_error(matrix: np.ndarray, packed: Packed, rows: int = 64) -> float:
    """The share of the norm that is removed, from the first rows: reading all would double the time."""
    head = packed.tiles(0, min(rows, packed.rows))
    whole, kept = (
        np.square(decode(values.view(matrix.dtype), packed.dtype), dtype=np.float64).sum()
        for values in (matrix[:rows], head.values.cpu().numpy())
    )
    return float(np.sqrt(max(0.0, 1 - kept / whole))) if whole else 0.0
