"""Write an export's folder whole or not at all, with its config, tokenizer, card and licence."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorbit.artifacts import holding, try_lock, wait_for_lock, write_bytes
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import CARD, is_side_file, licence_files
from tensorbit.formats.store import Store

SOURCE_CARD = "SOURCE_CARD.md"
STAGING = ".unfinished"
RANDOM_LETTERS = 8  # that tempfile adds to a name
CONFIG = "config.json"
NOT_HIDDEN = "[!.]*"  # leaves the lock out


def licence_documents(store: Store) -> dict[str, bytes]:
    """Return the source's card under another name, and its licence and processor files."""
    files = {name: store.files[name]() for name in licence_files(store.files)}
    if CARD in files:
        files[SOURCE_CARD] = files.pop(CARD)
    return files


def config_and_tokenizer_files(store: Store) -> dict[str, bytes]:
    return {name: store.files[name]() for name in filter(is_side_file, store.files)}


@contextmanager
def staged(folder: Path, small_files: Mapping[str, bytes], last: str = CONFIG) -> Iterator[Path]:
    """Yield a place for the weights. They move into `folder` with all other files, if no error is raised.

    A folder that has the small file `last` is whole.
    """
    _remove_dead_scratch(folder)
    if _in_use(folder):
        raise TensorbitError(f"{folder} is in use. Choose a new or an empty folder.")
    staging = folder / STAGING
    lock = try_lock(staging / ".lock")
    if lock is None:
        raise TensorbitError(f"Another export is writing to {folder}. Wait for it, or choose another folder.")
    try:
        _remove_leftovers(staging)
        yield staging
        for name, data in small_files.items():
            write_bytes(staging / name, data)
        _publish(staging, folder, staging / last)
    finally:
        lock.release()
        shutil.rmtree(staging)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for one export. If that is killed, the next one in `parent` removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_dead_scratch(parent)
    with TemporaryDirectory(dir=parent, prefix=f"{STAGING}-") as name, holding(wait_for_lock(Path(name, ".lock"))):
        yield Path(name)


def _remove_dead_scratch(parent: Path) -> None:
    for folder in parent.glob(f"{STAGING}-{'?' * RANDOM_LETTERS}/"):
        if not folder.is_symlink() and (lock := try_lock(folder / ".lock")):
            with holding(lock):
                shutil.rmtree(folder, ignore_errors=True)


def _in_use(folder: Path) -> bool:
    if folder.is_dir():
        return any(path.name != STAGING for path in folder.iterdir())
    return folder.exists()


def _remove_leftovers(staging: Path) -> None:
    """An export that was killed may have left some."""
    for path in staging.glob(NOT_HIDDEN):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _publish(staging: Path, folder: Path, last: Path) -> None:
    usual_mode = last.stat().st_mode  # a library may have written its files for their owner alone
    others = [path for path in staging.glob(NOT_HIDDEN) if path != last]
    for path in [*others, last]:
        if path.is_file():
            path.chmod(usual_mode)
        path.replace(folder / path.name)
