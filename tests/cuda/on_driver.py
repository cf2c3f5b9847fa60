"""Run on the stand-in driver by test_cuda.py. A direct launch must give the bytes that numba's dispatcher gave."""

import ctypes

import numpy as np
import torch

from benchmarks import stand_in
from tensorbit.cuda import dispatch, launch

driver, checked = stand_in.connect(), set()
kept, count = ctypes.c_int.in_dll(driver, "kept_count"), ctypes.c_long.in_dll(driver, "launch_count")
latest = np.frombuffer((ctypes.c_char * (48 + 64 * 8)).in_dll(driver, "latest"), np.uint8)


def twice(kernel, grid, threads, *arguments):
    sizes = [size for x in arguments for size in ([8] * 7 if isinstance(x, torch.Tensor) else [np.asarray(x).nbytes])]
    kept.value, before, seen = len(sizes), count.value, []
    dispatch._known.clear()
    for _ in range(2):
        latest[:] = 0
        dispatch.launch(kernel, grid, threads, *arguments)
        parameters = [bytes(latest[48 + 8 * index :][:size]) for index, size in enumerate(sizes)]
        seen.append((latest[:28].view(np.uint32).tolist(), latest[32:48].view(np.uint64).tolist(), parameters))
    assert seen[0] == seen[1] and count.value == before + 2 and len(dispatch._known) == 1
    assert seen[0][0] == [*grid, *[1] * (3 - len(grid)), threads, 1, 1, 0]
    assert (
        seen[0][1][0] == stand_in.STREAM.cuda_stream
        and int.from_bytes(parameters[4], "little") == arguments[0].data_ptr()
    )
    checked.add(kernel.py_func.__qualname__.partition(".")[0])


launch._launch = twice
for call in stand_in.every_kernel().values():
    call()
print(*sorted(checked))
