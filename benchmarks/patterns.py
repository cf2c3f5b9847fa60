"""The decoding speed of each pattern, beside dense weights of the same width."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import SMOLLM, machine, model_folder, print_table
from benchmarks.decode import DECODE, Recipe, contender, medians, our_file

PATTERNS = "2:4", "4:8", "6:8", "8:16"
TARGET = 0.8  # of the dense speed
TOKENS = 48


def _rows(source: Path, patterns: list[str], bits: int, threads: int, rounds: int) -> Iterator[tuple[object, ...]]:
    files = {"none": source}
    for sparsity in patterns if bits == 16 else ["none", *patterns]:
        files[sparsity] = our_file(source, Recipe(sparsity, bits), threads)
    speeds = medians({name: contender(file, threads, tokens=TOKENS) for name, file in files.items()}, rounds)
    dense = speeds["none"][DECODE]
    for pattern in patterns:
        speed = speeds[pattern][DECODE]
        yield (
            pattern,
            f"{speed:.0f}",
            f"{dense:.0f}",
            f"{speed / dense:.2f}",
            "yes" if speed >= TARGET * dense else "NO",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--patterns", nargs="+", default=list(PATTERNS))
    parser.add_argument("--bits", nargs="+", type=int, default=[16, 4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(machine(options.threads))
    for bits in options.bits:
        rows = _rows(model_folder(options.model), options.patterns, bits, options.threads, options.rounds)
        print_table((f"At {bits} bits", "Tokens/s", "Dense", "Ratio", f"At least {TARGET}"), rows)


if __name__ == "__main__":
    main()
