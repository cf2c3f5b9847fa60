"""Name files by llama.cpp's types, since the Hub, `llama-cli -hf REPO:TAG` and Ollama know a file by such a tag.

Our files mix types in a way of their own, so a tag says only which of llama.cpp's files has about the same size.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType
from scipy.optimize import linear_sum_assignment

from tensorbit.errors import TensorbitError
from tensorbit.formats.gguf.file import GgufFile

# The bits a weight of llama.cpp's own files of an 8B model.
MIXTURES = {
    "Q2_K_S": 2.97,
    "Q2_K": 3.16,
    "Q3_K_S": 3.64,
    "Q3_K_M": 4.0,
    "Q3_K_L": 4.3,
    "Q4_K_S": 4.67,
    "Q4_K_M": 4.89,
    "Q5_K_S": 5.57,
    "Q5_K_M": 5.7,
    "Q6_K": 6.56,
    "Q8_0": 8.5,
}
PLAIN_TYPES = ("IQ4_NL", "Q4_0", "Q5_0", "Q8_0", "F16", "BF16", "F32")  # which name a file whose blocks have no other
FAR = 1e6
Matrices = Mapping[str, tuple[GGMLQuantizationType, int]]  # by llama.cpp's name: the type, and the count of weights


def matrices_of(file: GgufFile) -> Matrices:
    return {
        name: (file.tensors[name].ggml_type, entry.count)
        for name, entry in file.entries.items()
        if len(entry.shape) > 1
    }


def describe_types(writer: GGUFWriter, matrices: Matrices) -> None:
    (tag,) = size_tags([matrices])
    writer.add_file_type(LlamaFileType.ALL_F32 if tag == "F32" else LlamaFileType[f"MOSTLY_{tag}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)


def size_tags(files: Sequence[Matrices]) -> list[str]:
    """A tag of its own for each file, as near to its size as the others allow."""
    tags = list(dict.fromkeys([*MIXTURES, *PLAIN_TYPES]))
    costs = np.array([[_cost(matrices, tag) for tag in tags] for matrices in files])
    rows, columns = linear_sum_assignment(costs)
    if len(rows) < len(files) or costs[rows, columns].max() >= FAR:
        raise TensorbitError(f"There are tags for {len(MIXTURES)} files. Name fewer models, each by its model.tbm.")
    return [tags[column] for column in columns]


def _cost(matrices: Matrices, tag: str) -> float:
    in_blocks = {kind.name for name, (kind, _) in matrices.items() if name.startswith("blk.")}
    if in_blocks == {tag} and tag in PLAIN_TYPES:
        return -1.0
    if tag not in MIXTURES:
        return FAR
    stored = sum(count * GGML_QUANT_SIZES[kind][1] / GGML_QUANT_SIZES[kind][0] for kind, count in matrices.values())
    bits = 8 * stored / sum(count for _, count in matrices.values())
    return float(np.log(bits / MIXTURES[tag]) ** 2)
