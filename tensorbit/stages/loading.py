"""Open what earlier stages left."""

from pathlib import Path

import torch
from torch import Tensor

from tensorbit.devices import choose_device
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array
from tensorbit.formats.store import Store
from tensorbit.matmul import rough_dtype
from tensorbit.models.network import Network

Shards = int | list[int]  # a count, for an even split, or the first block of each


def open_network(store: Store, device: str, exact: bool = False) -> Network:
    """`exact` keeps every product in fp32."""
    place = choose_device(device).torch()
    return Network(store, place, torch.float32 if exact else rough_dtype(place))


def load_tensor(path: Path) -> Tensor:
    return torch.from_numpy(load_array(path))


def load_gradient(folder: Path | None, block: int) -> Tensor:
    assert folder is not None
    return to_torch(load_array(folder / f"gradient-{block}.part"), "bf16")


def shard_blocks(shards: Shards, blocks: int) -> list[range]:
    starts = shards if isinstance(shards, list) else [-(-index * blocks // shards) for index in range(shards)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], blocks], strict=True)]
