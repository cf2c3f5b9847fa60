"""Microseconds of Python for each launch of a kernel, on a stand-in driver. This needs a C compiler, and no GPU."""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks import stand_in
from benchmarks.common import machine, print_table


def _rows() -> Iterator[tuple[str, ...]]:
    from tensorbit.cuda import dispatch, launch

    stand_in.connect()

    def micros(work: partial, count: int = 200) -> float:
        return 1e6 * min(timeit.repeat(work, number=count, repeat=7)) / count

    for name, call in stand_in.every_kernel().items():
        with patch.object(launch, "_launch", wraps=dispatch.launch) as spy:
            call()
        kernel, grid, threads, *arguments = spy.call_args.args
        through_numba = partial(dispatch._through_numba, kernel, grid, threads, stand_in.STREAM.cuda_stream, arguments)
        direct = micros(partial(dispatch.launch, *spy.call_args.args))
        with_allocation = micros(partial(call)) / spy.call_count
        yield name, f"{direct:.0f}", f"{with_allocation:.0f}", f"{micros(through_numba, 20):.0f}"


def main() -> None:
    if sys.argv[1:] == ["connected"]:
        print(machine(1))
        print_table(("Kernel", "Launch", "With its output's allocation", "Through numba's dispatcher"), _rows())
        return
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "benchmarks.launches", "connected"
        sys.exit(subprocess.run(command, env=os.environ | stand_in.build(Path(folder))).returncode)


if __name__ == "__main__":
    main()
