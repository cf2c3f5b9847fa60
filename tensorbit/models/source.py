"""Open a source model's folder, with the tokenizer.json that the runtime reads."""

from functools import cache
from pathlib import Path

from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.checkpoint import Checkpoint, side_files
from tensorbit.formats.store import Store

OLDER_TOKENIZERS = {"vocab.json", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model"}


def ensure_tokenizer(store: Store) -> Store:
    """Give a store that has only an older tokenizer's files a tokenizer.json, which is converted on first use."""

    @cache
    def convert() -> bytes:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(store.path, trust_remote_code=False, local_files_only=True)
            return str(tokenizer.backend_tokenizer.to_str()).encode()
        except Exception as error:
            raise TensorbitError(
                f"The tokenizer of {store.path} cannot be converted ({first_line(error)}). Add its tokenizer.json."
            ) from error

    if "tokenizer.json" not in store.files and store.files.keys() & OLDER_TOKENIZERS:
        store.files["tokenizer.json"] = convert
    return store


def open_source(folder: Path) -> Store:
    return ensure_tokenizer(Checkpoint(folder))


def open_side_files(folder: Path) -> Store:
    """Open the config and tokenizer alone, which arrive before the weights."""
    return ensure_tokenizer(Store(folder, "folder", files=side_files(folder)))
