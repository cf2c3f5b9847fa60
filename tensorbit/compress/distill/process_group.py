"""The processes that train one model together, each on its own device. There may be just one."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn

from tensorbit.pattern import Array, ceil_div


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in the group. Every process must call each method but `local_rows` together."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def shard(self, module: nn.Module) -> None:
        """Give each process a range of every matrix's rows, and so whole N:M groups and groups of a scale."""
        if self.size == 1:
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = distributed.device_mesh.init_device_mesh(self.device.type, (self.size,))
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    def local_rows(self, whole: Array) -> Array:
        """Return the rows that FSDP gives to this process."""
        rows_each = ceil_div(len(whole), self.size)
        start = self.rank * rows_each
        return whole[start : start + rows_each]

    def gather_rows(self, local_rows: Tensor, count: int) -> Tensor:
        """Return all `count` rows, given this process's."""
        if self.size == 1:
            return local_rows
        padded = local_rows.new_zeros(ceil_div(count, self.size), *local_rows.shape[1:])
        padded[: len(local_rows)] = local_rows
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        return torch.cat(parts)[:count]

    def gather(self, value: float) -> list[float]:
        """Return every process's value, by rank."""
        row = torch.tensor([value], dtype=torch.float64, device=self.device)
        return self.gather_rows(row, self.size).tolist()

    def mean(self, values: Tensor) -> Tensor:
        """Average over the processes. It may overwrite `values`."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size


def local_shard(tensor: Tensor) -> Tensor:
    """Return what this process holds of a parameter or its gradient."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
