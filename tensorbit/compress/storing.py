"""Put compressed layers into a container under their source's names, shapes and types, and read them back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from tensorbit import kernels
from tensorbit.compress.levels import Quantized
from tensorbit.compress.solved import Solved
from tensorbit.dtypes import decode, to_numpy, to_torch, torch_dtype
from tensorbit.encodings import Entry, Integer, Sparse
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.formats.writer import Writer
from tensorbit.models.layers import Layer, read_matrix
from tensorbit.models.network import Network
from tensorbit.pattern import Packed
from tensorbit.planning.form import Form

ERROR_ROWS = 64  # from which magnitude pruning's error is taken: reading all would double its time


def store_solved(writer: Writer, network: Network, solved: Mapping[Layer, Solved], forms: Mapping[Layer, Form]) -> None:
    """A layer may have its rows in several tensors, and a tensor may hold several experts."""
    pieces: dict[str, list[Solved]] = defaultdict(list)
    entries = {}
    for layer in sorted(solved, key=lambda layer: (layer.sources, layer.slot or 0)):
        for name, piece in zip(layer.sources, _by_source(solved[layer], len(layer.sources)), strict=True):
            pieces[name].append(piece)
            entries[name] = forms[layer].applied_to(network.store.entries[name], layer.transposed)
    for name, entry in entries.items():
        writer.add(name, _encode(name, entry, pieces[name]))


def _by_source(solved: Solved, count: int) -> list[Solved]:
    """Cut a layer into `count` equal runs of rows."""
    rows = len(solved.weight) // count
    pieces = []
    for index in range(count):
        own = slice(index * rows, (index + 1) * rows)
        mask = None if solved.mask is None else solved.mask[own]
        quantized = solved.quantized.split([rows] * count)[index] if solved.quantized else None
        pieces.append(Solved(solved.weight[own], mask, quantized))
    return pieces


def _encode(name: str, entry: Entry, pieces: Sequence[Solved]) -> Integer | Sparse:
    matrix = torch.cat([piece.weight for piece in pieces]).to(torch_dtype(entry.dtype))
    if any(kernels.check(matrix, entry.pattern, entry.dtype)):  # packing would hide a crowded group
        raise TensorbitError(f"The solver left {name} not finite, or not {entry.pattern}. Raise `damping`.")
    if entry.pattern and not entry.number_format:
        return Sparse.of(entry, kernels.pack(matrix, entry.pattern, entry.dtype))
    mask = torch.cat([piece.kept() for piece in pieces]).cpu().numpy() if entry.pattern else None
    return _integers(entry, [piece.quantized for piece in pieces if piece.quantized], mask)


def _integers(entry: Entry, parts: Sequence[Quantized], mask: np.ndarray | None = None) -> Integer:
    levels = to_numpy(torch.cat([part.levels for part in parts]))
    scales = to_numpy(torch.cat([part.scales for part in parts]))
    return Integer.of(entry, levels, scales, to_numpy(parts[0].factors), mask)


def store_table(writer: Writer, network: Network, name: str, table: Quantized) -> None:
    entry = replace(network.store.entries[name], number_format=table.number_format)
    writer.add(name, _integers(entry, [table]))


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

    def own_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)[first_row : first_row + layer.shape[0]]

    mask = None
    if masks := [own for tensor in tensors if (own := tensor.mask()) is not None]:
        mask = torch.from_numpy(own_rows(masks)).to(device)
    quantized = None
    if number_format := tensors[0].entry.number_format:
        levels, scales, factors = zip(*(x.parts() for x in tensors if isinstance(x, Integer)), strict=True)
        quantized = Quantized(
            number_format,
            levels=torch.from_numpy(own_rows(levels)).to(device),
            scales=to_torch(own_rows(scales), "bf16").to(device),
            factors=to_torch(factors[0], "bf16").to(device),
        )
    return Solved(read_matrix(store, layer, device), mask, quantized)
