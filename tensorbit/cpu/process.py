"""Set up a process that computes, and measure it."""

import gc
import os
import resource
from contextlib import suppress
from pathlib import Path

from tensorbit.cpu.heap import keep_freed_pages

SPINS = 2000  # before an idle OpenMP thread sleeps. Its default of 300,000 starves a thread that shares its core.


def prepare_process(threads: int) -> None:
    """Call before torch and numba are imported."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[name] = str(threads)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gc.set_threshold(100_000)  # importing transformers would start thousands of collections
    keep_freed_pages()


def peak_bytes() -> int:
    """This process's peak resident memory. On Linux, getrusage would count its parent's at the fork."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
