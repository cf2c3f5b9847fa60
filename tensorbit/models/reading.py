"""Bring a store's tensors to a torch device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorbit.dtypes import to_torch
from tensorbit.formats.store import Store
from tensorbit.models.layers import Layer


def _read(store: Store, name: str, device: torch.device) -> Tensor:
    """Moved first and expanded there, since the encoded form is smaller."""
    return to_torch(store.encoded(name).to(device).decode(), store.entries[name].dtype)


def read_tensors(store: Store, names: Sequence[str], device: torch.device) -> Tensor:
    """The tensors' rows, one after another."""
    pieces = [_read(store, name, device) for name in names]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def read_matrix(store: Store, layer: Layer, device: torch.device) -> Tensor:
    """[outputs, inputs], in the stored type."""
    if layer.slot is not None:
        name = layer.sources[0]
        weight = to_torch(store.rows(name, layer.slot, layer.slot + 1)[0], store.entries[name].dtype).to(device)
    else:
        weight = read_tensors(store, layer.sources, device)
    return weight.T.contiguous() if layer.transposed else weight
