"""`tensorbit doctor`: the back end, the machine and the versions in use."""

import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil

from tensorbit.cli.common import Parser, path
from tensorbit.devices import DEVICES, choose_device
from tensorbit.progress import size
from tensorbit.recipe import Recipe

PACKAGES = ("tensorbit", "torch", "numba", "numba-cuda", "transformers", "snakemake", "snakemake-executor-plugin-slurm")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_cpu() -> str:
    from llvmlite import binding

    from tensorbit.cpu.processor import processor
    from tensorbit.machine import available_cores

    return f"{available_cores()} cores, {binding.get_host_cpu_name()}, {processor().kernels} kernels"


def _describe_disk(folder: Path) -> str:
    folder = folder.absolute()
    while not folder.exists():
        folder = folder.parent
    return f"{size(shutil.disk_usage(folder).free)} free in {folder}"


def doctor(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit doctor", description="Say which back end will be used, and why.")
    parser.add_argument("--device", choices=DEVICES, default=Recipe.device)
    parser.add_argument("--results", type=path, default=Path(Recipe.results), help="the folder whose disk to measure")
    options = parser.parse(arguments)
    import torch

    from tensorbit.machine import free_memory
    from tensorbit.matmul import rough_dtype

    backend = choose_device(options.device)
    dtype = str(rough_dtype(backend.torch())).removeprefix("torch.")
    facts = {
        "back end": f"{backend.name}, because {backend.reason}",
        "products": f"{dtype} while pruning",
        "cpu": _describe_cpu(),
        "memory": f"{size(free_memory())} free of {size(psutil.virtual_memory().total)}",
        "disk": _describe_disk(options.results),
    }
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            free, total = torch.cuda.mem_get_info(index)
            facts[f"gpu {index}"] = f"{torch.cuda.get_device_name(index)}, {size(free)} free of {size(total)}"
    facts["python"] = platform.python_version()
    for package in PACKAGES:
        facts[package] = _version(package)
    for name, value in facts.items():
        print(f"{name:12}  {value}")
