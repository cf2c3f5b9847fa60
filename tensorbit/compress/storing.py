"""Put compressed layers into a container, under their source's names, shapes and types."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from tensorbit import kernels
from tensorbit.compress.block import Solved
from tensorbit.compress.quantize import Quantized, round_to_nearest
from tensorbit.compress.selection import Form
from tensorbit.dtypes import decode, to_numpy, torch_dtype
from tensorbit.encodings import Entry, Integer, Sparse
from tensorbit.errors import TensorbitError
from tensorbit.formats.writer import Writer
from tensorbit.models.layers import Layer, read_tensors
from tensorbit.models.network import Network
from tensorbit.number_formats import BY_BITS
from tensorbit.pattern import Packed, Pattern


def _entry(network: Network, name: str, layer: Layer, form: Form) -> Entry:
    return replace(
        network.store.entries[name],
        pattern=form.pattern,
        transposed=layer.transposed,
        number_format=BY_BITS.get(form.bits or 0),
    )


def _integers(entry: Entry, parts: Sequence[Quantized]) -> Integer:
    levels, scales = (to_numpy(torch.cat([getattr(part, key) for part in parts])) for key in ("levels", "scales"))
    return Integer.of(entry, levels, scales, to_numpy(parts[0].factors), levels != 0)


def store_solved(writer: Writer, network: Network, solved: Mapping[Layer, Solved], forms: Mapping[Layer, Form]) -> None:
    pieces: dict[str, list[tuple[Layer, int]]] = {}
    for layer in sorted(solved, key=lambda layer: (layer.sources, layer.slot or 0)):
        for index, name in enumerate(layer.sources):
            pieces.setdefault(name, []).append((layer, index))
    for name, parts in pieces.items():
        entry, count = _entry(network, name, parts[0][0], forms[parts[0][0]]), len(parts[0][0].sources)
        matrix = torch.cat([solved[layer].weight.chunk(count)[index] for layer, index in parts])
        matrix = matrix.to(torch_dtype(entry.dtype))
        if any(kernels.check(matrix, entry.pattern, entry.dtype)):  # packing would hide a crowded group
            raise TensorbitError(f"The solver left {name} not finite, or not {entry.pattern}. Raise `damping`.")
        if entry.pattern and not entry.bits:
            writer.add(name, Sparse.of(entry, kernels.pack(matrix, entry.pattern, entry.dtype)))
        else:
            rows = [len(matrix) // len(parts)] * count
            found = [whole.split(rows)[index] for layer, index in parts if (whole := solved[layer].quantized)]
            writer.add(name, _integers(entry, found))


def store_table(writer: Writer, network: Network, name: str, bits: int) -> None:
    entry = replace(network.store.entries[name], number_format=BY_BITS[bits])
    table = read_tensors(network.store, [name], network.device).reshape(entry.matrix)
    writer.add(name, _integers(entry, [round_to_nearest(table, bits)]))


def store_by_magnitude(writer: Writer, network: Network, layers: list[Layer], pattern: Pattern) -> dict[Layer, float]:
    """Packing keeps the largest weights, so it is all that this method needs. Returns each layer's error."""
    errors: dict[str, float] = {}
    for layer in layers:
        for name in (name for name in layer.sources if name not in errors):
            entry = _entry(network, name, layer, Form(pattern))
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
