"""Write an export's folder whole or not at all, with its config, tokenizer, card and licence."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorbit.artifacts import try_lock, write_bytes
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import CARD, SIDE_FILES, licence_files
from tensorbit.formats.store import Store

SOURCE_CARD = "SOURCE_CARD.md"
STAGING = ".unfinished"


def card_and_licence_files(store: Store, card: str) -> dict[str, bytes]:
    """Our card, and the source's own under another name, with its licence and processor files."""
    kept = {SOURCE_CARD if name == CARD else name: store.files[name]() for name in licence_files(store.files)}
    return kept | {CARD: card.encode()}


@contextmanager
def staged(folder: Path, store: Store, card: str) -> Iterator[Path]:
    """A place for the weights. They move into `folder` with all other files, if the block ends without an error."""
    if folder.exists() and (not folder.is_dir() or any(path.name != STAGING for path in folder.iterdir())):
        raise TensorbitError(f"{folder} is in use. Choose a new or an empty folder.")
    staging = folder / STAGING  # what a killed export left there is overwritten
    if (lock := try_lock(staging / ".lock")) is None:
        raise TensorbitError(f"Another export is writing to {folder}. Wait for it, or choose another folder.")
    try:
        for leftover in staging.glob("[!.]*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield staging
        sides = {name: store.files[name]() for name in SIDE_FILES if name in store.files}
        for name, data in (sides | card_and_licence_files(store, card)).items():
            write_bytes(staging / name, data)
        mode = (staging / "config.json").stat().st_mode
        for file in sorted(staging.glob("[!.]*"), key=lambda file: file.name == "config.json"):
            if file.is_file():
                file.chmod(mode)
            file.replace(folder / file.name)  # the config comes last: a folder that has it is whole
    finally:
        lock.release()
        shutil.rmtree(staging)
