"""The instructions that the kernels may use: those of the processor that numba compiles for."""

import platform
from dataclasses import dataclass
from functools import cache

import numba
from numba.core import codegen, registry
from numpy._core._multiarray_umath import __cpu_features__ as numpy_features

ARM_MACHINES = ("aarch64", "arm64")  # as Linux and macOS call them


@dataclass(frozen=True)
class Processor:
    avx2: bool = False
    avx512: bool = False  # with its instructions for bytes and words
    vnni: bool = False
    neon: bool = False
    dotprod: bool = False
    fp16: bool = False  # whether one instruction widens fp16

    @property
    def table_floats(self) -> int:
        """The most floats among which one instruction chooses for each lane."""
        if self.avx512 or self.neon:
            return 16
        return 8 if self.avx2 else 0

    @property
    def kernels(self) -> str:
        """The name of the form that the products take."""
        forms = {
            "AVX-512 VNNI": self.vnni,
            "AVX-512": self.avx512,
            "AVX2": self.avx2,
            "NEON with sdot": self.dotprod,
            "NEON without sdot": self.neon,
        }
        return next((name for name, present in forms.items() if present), "portable")


def describe(triple: str, features: str) -> Processor:
    """From LLVM's names for a target and its features."""
    present = set(features.split(","))
    if triple.startswith(ARM_MACHINES):
        return Processor(neon=True, dotprod="+dotprod" in present, fp16=True)
    avx2 = "+avx2" in present
    avx512 = avx2 and {"+avx512f", "+avx512bw"} <= present
    return Processor(avx2, avx512, vnni=avx512 and "+avx512vnni" in present, fp16="+f16c" in present)


@cache
def processor() -> Processor:
    triple, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return describe(triple, features)


def add_arm_features() -> None:
    """Tell numba of `sdot`, before it compiles anything. LLVM does not look for it; numpy asks Linux or macOS."""
    is_chosen = numba.config.CPU_FEATURES is not None
    if platform.machine() in ARM_MACHINES and numpy_features.get("ASIMDDP") and not is_chosen:
        numba.config.CPU_FEATURES = ",".join(filter(None, [codegen.get_host_cpu_features(), "+dotprod"]))
