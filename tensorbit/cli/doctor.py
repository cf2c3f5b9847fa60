"""`tensorbit doctor`."""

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


def doctor(arguments: list[str]) -> None:
    parser = Parser(prog="tensorbit doctor", description="Say which back end will be used, and why.")
    parser.add_argument("--device", choices=DEVICES, default=Recipe.device)
    parser.add_argument("--results", type=path, default=Path(Recipe.results), help="the folder whose disk to measure")
    options = parser.parse(arguments)
    import torch
    from llvmlite import binding

    from tensorbit.machine import available_cores, free_memory
    from tensorbit.matmul import rough_dtype

    backend, memory, features = (
        choose_device(options.device),
        psutil.virtual_memory(),
        binding.get_host_cpu_features(),
    )
    disk = next(place for place in (options.results.absolute(), *options.results.absolute().parents) if place.exists())
    vectors = "AVX-512" if features.get("avx512f") else "AVX2" if features.get("avx2") else "portable"
    facts = {
        "back end": f"{backend.name}, because {backend.reason}",
        "products": f"{str(rough_dtype(backend.torch())).removeprefix('torch.')} while pruning",
        "cpu": f"{available_cores()} cores, {binding.get_host_cpu_name()}, {vectors} decoding kernels",
        "memory": f"{size(free_memory())} free of {size(memory.total)}",
        "disk": f"{size(shutil.disk_usage(disk).free)} free in {disk}",
    }
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        free, total = torch.cuda.mem_get_info(index)
        facts[f"gpu {index}"] = f"{torch.cuda.get_device_name(index)}, {size(free)} free of {size(total)}"
    facts |= {"python": platform.python_version(), **{name: _version(name) for name in PACKAGES}}
    for name, value in facts.items():
        print(f"{name:12}  {value}")
