"""Open what earlier stages left."""

from pathlib import Path

import torch
from torch import Tensor

from tensorbit.compress.statistics import SharedInput, read_statistics
from tensorbit.devices import choose_device
from tensorbit.dtypes import to_torch
from tensorbit.evaluate.llama_cpp import LlamaCppNetwork, is_for_llama_cpp
from tensorbit.formats.arrays import load_array
from tensorbit.formats.gguf.file import GgufWeights
from tensorbit.formats.store import Store
from tensorbit.matmul import rough_dtype
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.pattern import ceil_div
from tensorbit.pipeline.texts import QUESTIONS
from tensorbit.stages.context import JobContext
from tensorbit.stages.parts import part_name

COARSE_BITS = 7


def open_network(store: Store, device: str, exact: bool = False) -> Network:
    """`exact` keeps every product in fp32."""
    place = choose_device(device).torch()
    return Network(store, place, torch.float32 if exact else rough_dtype(place))


def open_judged(store: Store, device: str) -> Network:
    """A compressed model, as its runtime computes it. Only far below a file's own rounding are products rough."""
    place = choose_device(device).torch()
    if not is_for_llama_cpp(store):
        return Network(store, place)
    is_coarse = isinstance(store, GgufWeights) and store.file.bits_per_weight < COARSE_BITS
    return LlamaCppNetwork(store, place, rough_dtype(place) if is_coarse else torch.float32)


def source_network(job: JobContext, exact: bool = False) -> Network:
    return open_network(job.open_source(), job.device, exact)


def load_tensor(path: Path) -> Tensor:
    return torch.from_numpy(load_array(path))


def load_windows(job: JobContext) -> Tensor:
    """Any short questions follow the other windows."""
    roles = [role for role in ("windows", QUESTIONS) if job.has(role)]
    return torch.cat([load_tensor(job.input(role, "windows.part")) for role in roles])


def load_states(job: JobContext, block: int) -> Tensor:
    """At the start of a shard."""
    return load_tensor(job.input("states", f"states-{block}.part"))


def load_gradient(job: JobContext, block: int, role: str = "gradients") -> Tensor:
    return to_torch(load_array(job.input(role, f"gradient-{block}.part")), "bf16")


def load_statistics(job: JobContext, network: Network, part: int) -> list[SharedInput]:
    """Of a block, or of OUTSIDE, from whichever shard gathered them. Empty for a job that has none."""
    paths = job.inputs("statistics", part_name(part))
    if not paths:
        return []
    return read_statistics(next(filter(Path.exists, paths), paths[0]), network, part)


def load_head_statistics(job: JobContext, network: Network) -> SharedInput | None:
    return next(iter(load_statistics(job, network, OUTSIDE)), None)


def shard_blocks(shards: int | list[int], blocks: int) -> list[range]:
    """`shards` is a count, for an even split, or the first block of each."""
    starts = shards if isinstance(shards, list) else [ceil_div(index * blocks, shards) for index in range(shards)]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], blocks], strict=True)]
