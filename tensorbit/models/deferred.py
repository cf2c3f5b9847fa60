"""A weight that is not in memory, and reads itself if anything uses it.

A meta tensor in its place would let some of torch's operations go on with uninitialised memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__}


class Deferred(Tensor):
    """A matrix has `apply`, so that a model which multiplies by it directly still goes through its Layer."""

    read: Callable[[], Tensor]
    apply: Callable[[Tensor], Tensor] | None = None  # [..., inputs] -> [..., outputs], without a bias
    transposed = False  # its shape is [inputs, outputs]
    experts: Sequence["Deferred"] = ()  # its slices along the first dimension

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], device: torch.device, read: Callable[[], Tensor]) -> Any:
        made = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=torch.float32, device=device)
        made.read = read
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        routed = _route(func, *args, **(kwargs or {})) if len(args) >= 2 else None
        if routed is not None:
            return routed
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, lambda x: x.read().float().reshape(x.shape), (args, kwargs or {}))
        return func(*args, **kwargs)


def _route(func: Any, left: Any, right: Any, /, bias: Any = None, *_: Any, **__: Any) -> Tensor | None:
    if func is Tensor.__getitem__ and isinstance(left, Deferred) and left.experts:
        one = isinstance(right, int) or (isinstance(right, Tensor) and right.ndim == 0)
        return left.experts[int(right)] if one else None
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
