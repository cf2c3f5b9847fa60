"""The random models behind `tb-run --mock` and `tb-prune --mock-size`."""

import json
import string
from contextlib import suppress
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models

from tensorbit import kernels
from tensorbit.encodings import Dense, Entry, Sparse
from tensorbit.errors import TensorbitError
from tensorbit.formats.llama import Shape
from tensorbit.formats.overwriting import occupied
from tensorbit.formats.tb01 import Original
from tensorbit.formats.tb01_writer import blob, write_tb
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Pattern


def _weights(count: int, pattern: Pattern) -> np.ndarray:
    return kernels.select(np.random.default_rng(0).standard_normal((1, count), np.float32), pattern)


def _is_mock(path: Path) -> bool:
    with suppress(TensorbitError, ValueError):
        store = Original(path, lone=True)
        ((name, entry),) = store.entries.items()
        if entry.pattern and entry.count % entry.pattern.m == 0:
            return np.array_equal(store.read(name), _weights(entry.count, entry.pattern)[0])
    return False


def write_mock_tensor(path: Path, count: int, pattern: Pattern, force: bool = False) -> None:
    if not force and path.is_file() and path.stat().st_size and not _is_mock(path):
        raise occupied(path)
    if count < 1 or count % pattern.m:
        raise TensorbitError(f"--mock-size {count} does not suit {pattern}. Give a positive multiple of {pattern.m}.")
    write_tb(path, blob(Entry((count,), "fp32", pattern), _weights(count, pattern)))


def write_mock_model(path: Path, hidden: int, intermediate: int, layers: int, vocab: int, seq_len: int) -> None:
    """A 2:4 Llama whose tokens are single characters."""
    if min(hidden, intermediate, layers, vocab, seq_len) < 1 or hidden % 4 or intermediate % 4 or layers > 4096:
        raise TensorbitError("The mock sizes must be positive, and hidden and intermediate multiples of 4.")
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64 if hidden % 64 == 0 else 1,
        "vocab_size": vocab,
        "max_position_embeddings": seq_len,
        "tie_word_embeddings": True,
    }
    symbols = " " + string.ascii_letters + string.digits + string.punctuation
    table = {symbols[i] if i < len(symbols) else f"<{i}>": i for i in range(vocab)}
    tokenizer = Tokenizer(models.BPE(table, [], unk_token=" "))
    tokenizer.decoder = decoders.Fuse()
    random, pattern = np.random.default_rng(0), Pattern(2, 4)
    with write_container(path, {}) as writer:
        for name, shape in Shape.of(config).tensors().items():
            values = random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
            if name.endswith("_proj.weight"):
                writer.add(name, Sparse.encode(Entry(shape, "fp32", pattern), values))
            else:
                writer.add(
                    name, Dense.encode(Entry(shape, "fp32"), values if len(shape) == 2 else np.ones_like(values))
                )
        writer.add_file("config.json", json.dumps(config).encode())
        writer.add_file("tokenizer.json", tokenizer.to_str().encode())
