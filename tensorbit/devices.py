"""Which back end does the work, and why."""

import importlib.util
import os
from pathlib import Path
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


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [name for name in listed.split(",") if name and name != "-1"]


def _cuda_problem() -> str | None:
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if importlib.util.find_spec("numba_cuda") is None:
        return "numba-cuda, the `cuda` extra, is not installed"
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
