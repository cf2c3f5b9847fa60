"""Which back end does the work, and why."""

import ctypes
import importlib.util
import os
import subprocess
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from tensorbit.errors import TensorbitError, suggest

DEVICES = ("auto", "cpu", "cuda")


class Backend(NamedTuple):
    name: str  # cpu or cuda
    reason: str
    simulated: bool = False

    def torch(self) -> Any:
        import torch

        return torch.device("cpu" if self.simulated else self.name)


def simulating() -> bool:
    """In numba's simulator, torch tensors stay in host memory and still go to the CUDA kernels."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


@cache
def _gpu_count() -> int:
    """A container may have the device files of GPUs that it cannot use. Asking CUDA would fix this process's choice."""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
        return sum(line.startswith("GPU ") for line in listed.splitlines())
    return 0


def _driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs."""
    with suppress(OSError, AttributeError):
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000
    return None


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(_gpu_count())]
    return [name for name in listed.split(",") if name and name != "-1"]


def _cuda_problem() -> str | None:
    """Why CUDA cannot be used, or None if it can."""
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    built_for = int(torch.version.cuda.partition(".")[0])
    driver = _driver_cuda()
    if driver and driver < built_for:
        return (
            f"torch is built for CUDA {torch.version.cuda}, and the driver runs only CUDA {driver}: install a driver "
            "of 580 or later, or torch's CUDA 12 build and the `cuda12` extra"
        )
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if importlib.util.find_spec("numba_cuda") is None:
        extra = "cuda12" if built_for < 13 else "cuda"
        return f"numba-cuda, the `{extra}` extra, is not installed"
    return None


def choose_device(wanted: str) -> Backend:
    if wanted not in DEVICES:
        raise TensorbitError(f"Unknown device {wanted!r}. {suggest(wanted, DEVICES)}")
    if wanted == "cpu":
        return Backend("cpu", "the device is set to cpu")
    if simulating():
        return Backend("cuda", "NUMBA_ENABLE_CUDASIM selects numba's simulator", simulated=True)
    problem = _cuda_problem()
    if problem is None:
        return Backend("cuda", "torch finds a CUDA device, and numba-cuda is installed")
    if wanted == "cuda":
        raise TensorbitError(f"The device is set to cuda, but {problem}. Use cpu or auto, or see `tensorbit doctor`.")
    return Backend("cpu", problem)
