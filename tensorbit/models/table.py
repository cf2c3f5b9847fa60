"""An embedding table that stays mapped in its stored type, and behaves as fp32."""

from typing import Any

import torch
from torch import Tensor


class Table:
    """Widening only the rows that are looked up saves gigabytes on a large vocabulary."""

    dtype = torch.float32

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.stored[index].float()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding:
            return args[1][args[0]]
        return func(*(item[:] if isinstance(item, Table) else item for item in args), **(kwargs or {}))
