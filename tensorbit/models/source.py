"""Open a source model as plain floats, with any adapter merged, and the tokenizer.json that the runtime reads."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorbit.artifacts import write_bytes
from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.adapter import Adapted
from tensorbit.formats.checkpoint import TEKKEN, Checkpoint, side_files
from tensorbit.formats.store import Store
from tensorbit.formats.widened import unquantized

OLDER_TOKENIZERS = {"vocab.json", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model", TEKKEN}


def ensure_tokenizer(store: Store) -> Store:
    """Give a store that has only another kind of tokenizer a tokenizer.json, which is converted on first use."""
    given = dict(store.files)

    @cache
    def convert() -> bytes:
        from transformers import AutoTokenizer

        try:
            with TemporaryDirectory() as folder:
                for name, read in given.items():
                    write_bytes(Path(folder, name), read())
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            return str(tokenizer.backend_tokenizer.to_str()).encode()
        except Exception as error:
            raise TensorbitError(
                f"The tokenizer of {store.path} cannot be converted ({first_line(error)}). Add its tokenizer.json."
            ) from error

    if "tokenizer.json" not in given and given.keys() & OLDER_TOKENIZERS:
        store.files["tokenizer.json"] = convert
    return store


def assembled(base: Store, adapter: Store | None = None) -> Store:
    store = unquantized(base)
    return ensure_tokenizer(Adapted(store, adapter) if adapter else store)


def open_source(*folders: Path) -> Store:
    """A model's folder, and then any adapter's."""
    return assembled(*map(Checkpoint, folders))


def open_side_files(folder: Path) -> Store:
    """Open the config and tokenizer alone, which arrive before the weights."""
    return ensure_tokenizer(Store(folder, "folder", files=side_files(folder)))
