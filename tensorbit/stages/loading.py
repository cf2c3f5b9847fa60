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
from tensorbit.models.source import open_source
from tensorbit.pattern import ceil_div
from tensorbit.stages.context import JobContext


def open_network(store: Store, device: str, exact: bool = False) -> Network:
    """`exact` keeps every product in fp32."""
    place = choose_device(device).torch()
    return Network(store, place, torch.float32 if exact else rough_dtype(place))


def source_network(job: JobContext, exact: bool = False) -> Network:
    return open_network(open_source(job.source), job.device, exact)


def load_tensor(path: Path) -> Tensor:
    return torch.from_numpy(load_array(path))


def load_windows(job: JobContext) -> Tensor:
    return load_tensor(job.input("windows", "windows.part"))


def load_gradient(job: JobContext, block: int, role: str = "gradients") -> Tensor:
    return to_torch(load_array(job.input(role, f"gradient-{block}.part")), "bf16")


def shard_blocks(shards: int | list[int], blocks: int) -> list[range]:
    """`shards` is a count, for an even split, or the first block of each."""
    starts = shards if isinstance(shards, list) else [ceil_div(index * blocks, shards) for index in range(shards)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], blocks], strict=True)]
