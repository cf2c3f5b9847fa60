"""Write the importance matrix that llama-quantize takes: the mean square of each input of each layer."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from gguf import GGUFType, GGUFWriter

from tensorbit.provenance import WindowFacts


def write_importance(file: Path, energies: Mapping[str, np.ndarray], text: WindowFacts) -> None:
    """`energies` has each tensor's by llama.cpp's name."""
    writer = GGUFWriter(file, GGUFType.IMATRIX)
    writer.add_type(GGUFType.IMATRIX)
    writer.add_array("imatrix.datasets", [text.name])
    writer.add_uint32("imatrix.chunk_count", text.samples)
    writer.add_uint32("imatrix.chunk_size", (text.tokens or 0) // text.samples)
    for name, energy in energies.items():
        sums = np.atleast_2d(energy).astype(np.float32)
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", np.ones((len(sums), 1), np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
