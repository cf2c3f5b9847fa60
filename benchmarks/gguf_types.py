"""How fast llama.cpp decodes each type, for the `slowdown` of each number format. Needs llama-bench on the PATH.

Every matrix of a given GGUF file is replaced by one of the type. Speed does not depend on the values.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import machine, measure, print_table
from tensorbit.export.gguf.blocks import ggml_type
from tensorbit.number_formats import Q4_K, NumberFormat
from tensorbit.targets import GGUF

FILLER = 0x11  # a byte that makes a small and finite scale


def write_in_one_type(source: Path, number_format: NumberFormat, file: Path) -> Path:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(file, reader.fields["general.architecture"].contents())
    for field in reader.fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            writer.add_key_value(field.name, field.contents(), *field.types[:2])
    kind = ggml_type(number_format)
    for tensor in reader.tensors:
        if len(tensor.shape) == 1:
            writer.add_tensor(tensor.name, tensor.data)
        else:
            byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape[::-1].tolist(), kind)
            writer.add_tensor(tensor.name, np.full(byte_shape, FILLER, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def tokens_per_second(file: Path, threads: int) -> float:
    flags = "--n-prompt", 0, "--n-gen", 16, "--repetitions", 2, "--threads", threads, "--output", "json"
    return json.loads(measure("llama-bench", "--model", file, *flags).output)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="of a model whose widths are multiples of 256")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        formats = *GGUF.superblock_formats, *GGUF.layer_formats
        files = {row: write_in_one_type(options.file, row, Path(folder, f"{row.name}.gguf")) for row in formats}
        rounds = [[tokens_per_second(file, options.threads) for file in files.values()] for _ in range(options.rounds)]
        speeds = dict(zip(files, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        rates = {row: speeds[row] * file.stat().st_size for row, file in files.items()}
    print(machine(options.threads))
    rows = [(row.name, f"{speeds[row]:.1f}", f"{rates[Q4_K] / rates[row] - 1:.2f}") for row in formats]
    print_table(("Type", "Tokens/s", "Slowdown"), rows)


if __name__ == "__main__":
    main()
