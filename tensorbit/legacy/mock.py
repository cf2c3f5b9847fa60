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
from tensorbit.formats.llama import MAX_BLOCKS, Shape
from tensorbit.formats.overwriting import occupied
from tensorbit.formats.tb01 import Original
from tensorbit.formats.tb01_writer import tensor_bytes, write_tb
from tensorbit.formats.writer import write_container
from tensorbit.pattern import Pattern


def _mock_weights(count: int, pattern: Pattern) -> np.ndarray:
    return kernels.select(np.random.default_rng(0).standard_normal((1, count), np.float32), pattern)


def _is_mock(path: Path) -> bool:
    """Whether a file holds a tensor that `write_mock_tensor` made, and so may be replaced."""
    with suppress(TensorbitError, ValueError):
        store = Original(path, lone=True)
        ((name, entry),) = store.entries.items()
        if entry.pattern and entry.count % entry.pattern.m == 0:
            return np.array_equal(store.read(name), _mock_weights(entry.count, entry.pattern)[0])
    return False


def write_mock_tensor(path: Path, count: int, pattern: Pattern, force: bool = False) -> None:
    """Write a `.tb` file of `count` random weights that follow a pattern."""
    if not force and path.is_file() and path.stat().st_size and not _is_mock(path):
        raise occupied(path)
    if count < 1 or count % pattern.m:
        raise TensorbitError(f"--mock-size {count} does not suit {pattern}. Give a positive multiple of {pattern.m}.")
    write_tb(path, tensor_bytes(Entry((count,), "fp32", pattern), _mock_weights(count, pattern)))


def write_mock_model(path: Path, hidden: int, intermediate: int, layers: int, vocab: int, seq_len: int) -> None:
    """Write a random 2:4 Llama whose tokens are single characters."""
    if min(hidden, intermediate, layers, vocab, seq_len) < 1 or hidden % 4 or intermediate % 4 or layers > MAX_BLOCKS:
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
    random = np.random.default_rng(0)
    with write_container(path, {}) as writer:
        for name, shape in Shape.of(config).tensors().items():
            values = random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
            if len(shape) == 1:  # a norm
                values = np.ones_like(values)
            if name.endswith("_proj.weight"):
                writer.add(name, Sparse.encode(Entry(shape, "fp32", Pattern(2, 4)), values))
            else:
                writer.add(name, Dense.encode(Entry(shape, "fp32"), values))
        writer.add_file("config.json", json.dumps(config).encode())
        writer.add_file("tokenizer.json", _character_tokenizer(vocab).to_str().encode())


def _character_tokenizer(size: int) -> Tokenizer:
    symbols = list(" " + string.ascii_letters + string.digits + string.punctuation)[:size]
    symbols += [f"<{token}>" for token in range(len(symbols), size)]
    vocabulary = {symbol: token for token, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token=" "))
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
