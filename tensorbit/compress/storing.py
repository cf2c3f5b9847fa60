"""Put compressed layers into a container under their source's names, shapes and types, and read them back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress.solved import Solved
from tensorbit.dtypes import decode, torch_dtype
from tensorbit.encodings import Encoded, Entry, QuantizedEncoding, Sparse, quantized_encoding
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.formats.writer import Writer
from tensorbit.models.layers import Layer, read_matrix
from tensorbit.models.network import Network
from tensorbit.pattern import Packed
from tensorbit.planning.form import Form
from tensorbit.quantized import Quantized

ERROR_ROWS = 64  # from which magnitude pruning's error is taken: reading all would double its time


class _Piece(NamedTuple):
    """The rows that one layer has in one tensor."""

    weights: Tensor | Quantized
    mask: Tensor | None


def store_solved(
    writer: Writer, network: Network, solved: Mapping[Layer, Solved | Quantized], forms: Mapping[Layer, Form]
) -> None:
    """A layer may have its rows in several tensors, and a tensor may hold several experts."""
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    entries = {}
    for layer in sorted(solved, key=lambda layer: (layer.sources, layer.slot or 0)):
        for name, piece in zip(layer.sources, _by_source(layer, solved[layer]), strict=True):
            pieces[name].append(piece)
            entries[name] = forms[layer].applied_to(network.store.entries[name], layer.transposed)
    for name, entry in entries.items():
        writer.add(name, _encode(name, entry, pieces[name]))


def _by_source(layer: Layer, solved: Solved | Quantized) -> Iterator[_Piece]:
    """Cut a layer into an equal run of rows for each of its tensors."""
    whole = (
        _Piece(solved, None)
        if isinstance(solved, Quantized)
        else _Piece(solved.quantized or solved.weight, solved.mask)
    )
    rows = layer.shape[0] // len(layer.sources)
    for first in range(0, layer.shape[0], rows):
        own = slice(first, first + rows)
        weights = whole.weights.rows(own) if isinstance(whole.weights, Quantized) else whole.weights[own]
        yield _Piece(weights, None if whole.mask is None else whole.mask[own])


def _encode(name: str, entry: Entry, pieces: Sequence[_Piece]) -> Encoded:
    fault = TensorbitError(f"The solver left {name} not finite, or not {entry.pattern}. Raise `damping`.")
    if entry.number_format:
        quantized = Quantized.stacked([piece.weights for piece in pieces if isinstance(piece.weights, Quantized)])
        masks = [piece.mask.cpu().numpy() for piece in pieces if piece.mask is not None]
        if not np.isfinite(quantized.scales).all():
            raise fault
        return quantized_encoding(entry.number_format).of(entry, quantized, np.concatenate(masks) if masks else None)
    assert entry.pattern is not None
    matrix = torch.cat([piece.weights for piece in pieces if isinstance(piece.weights, Tensor)]).to(
        torch_dtype(entry.dtype)
    )
    if any(kernels.check(matrix, entry.pattern, entry.dtype)):  # packing would hide a crowded group
        raise fault
    return Sparse.of(entry, kernels.pack(matrix, entry.pattern, entry.dtype))


def store_table(writer: Writer, network: Network, name: str, table: Quantized) -> None:
    entry = replace(network.store.entries[name], number_format=table.number_format)
    writer.add(name, _encode(name, entry, [_Piece(table, None)]))


def store_by_magnitude(writer: Writer, network: Network, forms: Mapping[Layer, Form]) -> dict[Layer, float]:
    """Prune layers that are not rounded, and return their errors. Packing itself keeps the largest weights."""
    errors: dict[str, float] = {}
    for layer, form in forms.items():
        assert form.pattern is not None
        for name in layer.sources:
            if name in errors:  # another expert of the same tensor
                continue
            entry = form.applied_to(network.store.entries[name], layer.transposed)
            matrix = entry.to_matrix(network.store.read(name))
            packed = kernels.pack(torch.from_numpy(matrix).to(network.device), form.pattern, entry.dtype)
            writer.add(name, Sparse.of(entry, packed))
            errors[name] = _removed_share(matrix, packed)
    return {layer: errors[layer.sources[0]] for layer in forms}


def _removed_share(matrix: np.ndarray, packed: Packed) -> float:
    """Of the norm."""

    def energy(values: np.ndarray) -> float:
        return np.square(decode(values.view(matrix.dtype), packed.dtype), dtype=np.float64).sum()

    whole = energy(matrix[:ERROR_ROWS])
    kept = energy(packed.tiles(0, min(ERROR_ROWS, packed.rows)).values.cpu().numpy())
    return float(np.sqrt(max(0.0, 1 - kept / whole))) if whole else 0.0


def read_solved(store: Store, layer: Layer, device: torch.device) -> Solved:
    """What `store_solved` stored of a layer."""
    tensors = [store.encoded(name) for name in layer.sources]
    first_row = (layer.slot or 0) * layer.shape[0]
    own = slice(first_row, first_row + layer.shape[0])
    masks = [mask for tensor in tensors if (mask := tensor.mask()) is not None]
    parts = [tensor.quantized() for tensor in tensors if isinstance(tensor, QuantizedEncoding)]
    return Solved(
        weight=read_matrix(store, layer, device),
        mask=torch.from_numpy(np.concatenate(masks)[own]).to(device) if masks else None,
        quantized=Quantized.stacked(parts).rows(own) if parts else None,
    )
