"""Run on the stand-in driver by test_cuda.py. A direct launch must give the bytes that numba's dispatcher gave."""

import ctypes
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import stand_in
from tensorbit.cuda import dispatch, launch

driver = stand_in.connect()
kept_count = ctypes.c_int.in_dll(driver, "kept_count")
launch_count = ctypes.c_long.in_dll(driver, "launch_count")
latest = np.frombuffer((ctypes.c_char * (48 + 96 * 8)).in_dll(driver, "latest"), np.uint8)
checked = set()


class Launch(NamedTuple):
    """What the driver was given."""

    dimensions: list[int]  # of the grid and of the block, and the shared memory
    handles: list[int]  # the stream first
    parameters: list[bytes]


def parameter_sizes(arguments):
    """A flat array takes seven parameters of 8 bytes."""
    sizes = []
    for argument in arguments:
        sizes += [8] * 7 if isinstance(argument, torch.Tensor) else [np.asarray(argument).nbytes]
    return sizes


def twice(kernel, grid, threads, *arguments):
    sizes = parameter_sizes(arguments)
    kept_count.value = len(sizes)
    launches_before = launch_count.value
    dispatch._known.clear()

    def observe():
        latest[:] = 0
        dispatch.launch(kernel, grid, threads, *arguments)
        parameters = [bytes(latest[48 + 8 * index :][:size]) for index, size in enumerate(sizes)]
        return Launch(latest[:28].view(np.uint32).tolist(), latest[32:48].view(np.uint64).tolist(), parameters)

    through_numba = observe()
    direct = observe()
    assert direct == through_numba
    assert launch_count.value == launches_before + 2 and len(dispatch._known) == 1
    assert direct.dimensions == [*grid, *[1] * (3 - len(grid)), threads, 1, 1, 0]
    assert direct.handles[0] == stand_in.STREAM.cuda_stream
    assert int.from_bytes(direct.parameters[4], "little") == arguments[0].data_ptr()
    checked.add(kernel.py_func.__qualname__.partition(".")[0])


launch._launch = twice
for call in stand_in.every_kernel().values():
    call()
print(*sorted(checked))
