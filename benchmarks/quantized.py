"""What plain quantization costs: the layers that pruning takes, rounded to the nearest of 2^bits levels."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import texts as corpus
from benchmarks.common import WORK, model_folder, print_table

GROUP = 32  # weights that share a 16-bit scale


def _rounded(weight: torch.Tensor, bits: int) -> torch.Tensor:
    groups, half = weight.float().view(-1, GROUP), 2 ** (bits - 1)
    scale = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -half).half().float()
    return ((groups / scale).nan_to_num().round().clamp(-half, half - 1) * scale).view(weight.shape)


def _rows(model: Path, texts: corpus.Texts) -> Iterator[list[str]]:
    tensors = load_file(model / "model.safetensors")
    layers = {name: weight for name, weight in tensors.items() if ".layers." in name and weight.ndim == 2}
    whole = sum(tensor.nbytes for tensor in tensors.values())
    folder = shutil.copytree(model, WORK / "quantized", dirs_exist_ok=True)
    for bits in (8, 4):
        rounded = {name: _rounded(weight, bits) for name, weight in layers.items()}
        save_file(tensors | rounded, folder / "model.safetensors", {"format": "pt"})
        saved = sum(weight.nbytes - weight.numel() * (bits + 16 / GROUP) / 8 for weight in layers.values())
        yield [f"{bits} bits", *texts.score(folder), f"{1 - saved / whole:.2f}"]


if __name__ == "__main__":
    options = corpus.parser(__doc__).parse_args()
    model = model_folder(options.model)
    print_table((model.name, "Wiki", "Docs", "Size against source"), _rows(model, corpus.Texts.find(options.data)))
