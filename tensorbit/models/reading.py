"""Bring a store's tensors to a torch device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.dtypes import to_torch
from tensorbit.formats.store import Store
from tensorbit.models.layers import Layer
from tensorbit.pattern import Packed


def read_packed(store: Store, name: str, device: torch.device) -> Packed:
    stored, place = store.packed(name), partial(torch.as_tensor, device=device)
    return replace(stored, values=place(stored.values), positions=place(stored.positions))


def _read(store: Store, name: str, device: torch.device) -> Tensor:
    entry = store.entries[name]
    if entry.packable:  # moved first and expanded there, since the packed form is smaller
        matrix = to_torch(kernels.unpack(read_packed(store, name, device)), entry.dtype)
        return matrix.T if entry.transposed else matrix.view(entry.shape)
    return to_torch(store.read(name), entry.dtype).to(device)


def read_tensors(store: Store, names: Sequence[str], device: torch.device) -> Tensor:
    """The tensors' rows, one after another."""
    pieces = [_read(store, name, device) for name in names]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def read_matrix(store: Store, layer: Layer, device: torch.device) -> Tensor:
    """[outputs, inputs], in the stored type."""
    if layer.slot is not None:
        name = layer.sources[0]
        return to_torch(store.rows(name, layer.slot, layer.slot + 1)[0], store.entries[name].dtype).to(device)
    weight = read_tensors(store, layer.sources, device)
    return weight.T.contiguous() if layer.transposed else weight
