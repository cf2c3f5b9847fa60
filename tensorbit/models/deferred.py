"""Stand-ins for fp32 weights, which spare the memory that those would take.

A Deferred is a weight that is not in memory, and reads itself if anything uses it. A meta tensor in its place would
let some of torch's operations go on with uninitialised memory. A Table is an embedding table that stays in its stored
type, and gives the rows that are looked up in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__}


class Deferred(Tensor):
    """A weight that reads itself when it is used.

    A matrix has `apply`, so that a model which multiplies by it directly still goes through its Layer.
    """

    read: Callable[[], Tensor]
    apply: Callable[[Tensor], Tensor] | None = None  # [..., inputs] -> [..., outputs], without a bias
    transposed = False  # its shape is [inputs, outputs]
    experts: Sequence["Deferred"] = ()  # its slices along the first dimension

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], device: torch.device, read: Callable[[], Tensor]) -> Any:
        tensor = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=torch.float32, device=device)
        tensor.read = read
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) >= 2:
            result = _without_reading(func, *args, **kwargs)
            if result is not None:
                return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, _materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def _materialize(weight: Deferred) -> Tensor:
    return weight.read().float().reshape(weight.shape)


def _without_reading(func: Any, left: Any, right: Any, /, bias: Any = None, *_: Any, **__: Any) -> Tensor | None:
    """Pick one expert, or multiply through a Layer. Any other operation gives None, and needs the weight itself."""
    if func is Tensor.__getitem__ and isinstance(left, Deferred) and left.experts:
        is_scalar = isinstance(right, int) or (isinstance(right, Tensor) and right.ndim == 0)
        return left.experts[int(right)] if is_scalar else None
    if isinstance(right, Deferred):
        if func is torch.nn.functional.linear and right.apply and not right.transposed:
            return right.apply(left) if bias is None else right.apply(left) + bias
        if func in PRODUCTS and right.apply and right.transposed:
            return right.apply(left)
        if func is torch.bmm and right.experts:
            return torch.stack([rows @ expert for rows, expert in zip(left, right.experts, strict=True)])
    elif func in PRODUCTS and isinstance(left, Deferred) and left.apply and not left.transposed and right.ndim > 1:
        return left.apply(right.mT).mT
    return None


class Table:
    """An embedding table that widens only the rows that are looked up, which saves gigabytes on a large vocabulary."""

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
            ids, table = args[:2]
            return table[ids]
        widened = [item.stored.float() if isinstance(item, Table) else item for item in args]
        return func(*widened, **(kwargs or {}))
