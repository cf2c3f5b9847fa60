"""The processes that train one model together, each on its own device. There may be just one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from tensorbit.pattern import ceil_div


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def shard(self, module: nn.Module) -> None:
        """Each process keeps a range of every matrix's rows, and so whole groups and spans."""
        if self.size > 1:
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

            mesh = distributed.device_mesh.init_device_mesh(self.device.type, (self.size,))
            policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    def rows(self, whole: Tensor) -> Tensor:
        """This process's, as FSDP deals them."""
        each = ceil_div(len(whole), self.size)
        return whole[self.rank * each :][:each]

    def join(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows, from each process's own."""
        if self.size == 1:
            return own
        padded = own.new_zeros(ceil_div(count, self.size), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        return torch.cat(parts)[:count]

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def gather(self, value: float) -> list[float]:
        """Each process's number."""
        return self.join(torch.tensor([value], dtype=torch.float64, device=self.device), self.size).tolist()


def local(tensor: Any) -> Tensor:
    """What this process holds of a parameter or its gradient."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
