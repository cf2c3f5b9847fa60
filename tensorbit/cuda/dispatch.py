"""Start a kernel on torch's memory and stream.

numba's dispatcher takes hundreds of microseconds to inspect its arguments. So only the first launch of each kind
goes through it, and later ones hand the driver the same parameters directly.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numba import cuda
from torch import Tensor

from tensorbit.devices import simulating

MOST_KINDS = 4096
_known: dict[tuple[object, ...], Callable[..., None]] = {}  # the direct launch of each kind


def launch(kernel: Any, grid: tuple[int, ...], threads: int, *arguments: Any) -> None:
    """Start a kernel. Tensors reach it flat. Other arguments are ints, or numpy's scalars."""
    if 0 in grid:
        return
    if simulating():
        kernel[grid, threads](*(x.view(-1).numpy() if isinstance(x, Tensor) else x for x in arguments))
        return
    device = arguments[0].device
    stream = torch.cuda.current_stream(device).cuda_stream
    kind = [device, kernel, grid, threads, stream]
    parameters: list[object] = []
    for item in arguments:
        if isinstance(item, Tensor):
            if not item.is_contiguous() or item.device != device:
                raise ValueError("a kernel's tensors must be contiguous, and lie on one device")
            count = item.numel()
            dtype = item.dtype
            kind.append(dtype)
            parameters += 0, 0, count, dtype.itemsize, item.data_ptr(), count, dtype.itemsize  # as numba lays one out
        else:
            parameters.append(item)
    key = tuple(kind)
    if direct := _known.get(key):
        direct(*parameters)
        return
    if len(_known) >= MOST_KINDS:
        _known.clear()
    _known[key] = _through_numba(kernel, grid, threads, stream, arguments)


def _through_numba(kernel: Any, grid: tuple[int, ...], threads: int, stream: int, arguments: Any) -> Any:
    """Compile if need be, and launch. Returns a function that launches it again from raw parameters."""
    from cuda import core

    with cuda.gpus[arguments[0].device.index], warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")
        configured = kernel[grid, threads, cuda.external_stream(stream)]
        overloads = []  # the one that numba chooses for these arguments
        configured.pre_launch_callbacks.append(lambda overload, _: overloads.append(overload))
        try:
            configured(*(cuda.as_cuda_array(x.view(-1), sync=False) if isinstance(x, Tensor) else x for x in arguments))
        finally:
            configured.pre_launch_callbacks.pop()
        function = overloads[0].library.get_cufunc().kernel
    return partial(core.launch, configured.stream, core.LaunchConfig(grid=grid, block=threads), function)
