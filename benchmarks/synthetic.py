"""Random Llama-family checkpoints of any size, written without holding them in memory."""

import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from tensorbit.formats.llama import EMBEDDING, HEAD, Shape
from tensorbit.formats.store import Store
from tensorbit.planning.form import Form

MISTRAL_7B = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
POOL = 1 << 24  # random values, of which each tensor takes runs from random places
ONE = 0x3F80


def forms_of(model: Store) -> dict[str, Form]:
    """For a benchmark that starts from a container, and has no run beside it."""
    return {name: Form.of(entry) for name, entry in model.entries.items()}


def _write_file(path: Path, shapes: dict[str, tuple[int, ...]], random: np.random.Generator) -> None:
    pool = ((0.02 * random.standard_normal(POOL, np.float32)).view(np.uint32) >> 16).astype(np.uint16)
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            for left in range(math.prod(shape), 0, -POOL // 2):
                run = pool[random.integers(POOL // 2) :][: min(left, POOL // 2)]
                file.write(run.data if len(shape) > 1 else np.full_like(run, ONE).data)


def write_model(folder: Path, **changes: Any) -> Path:
    """Mistral-7B's shape unless changed, in two files, with a tokenizer of one token for each byte."""
    config, random = {**MISTRAL_7B, **changes}, np.random.default_rng(0)
    shapes = Shape.of(config).tensors()
    shapes[HEAD] = shapes[EMBEDDING]
    files = {name: f"model-0000{1 + 2 * i // len(shapes)}-of-00002.safetensors" for i, name in enumerate(shapes)}
    folder.mkdir(parents=True, exist_ok=True)
    for file in sorted(set(files.values())):
        _write_file(folder / file, {name: shapes[name] for name in shapes if files[name] == file}, random)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_text(path: Path, characters: int, seed: int) -> Path:
    path.write_bytes(np.random.default_rng(seed).integers(32, 127, characters, np.uint8).tobytes())
    return path
