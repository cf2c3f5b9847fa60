"""Atomic writes, digests and locks: what lets a killed run go on."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock, Timeout

from tensorbit.errors import TensorbitError, say


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears at `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Read a JSON object that can be made again. A missing or damaged file is taken as empty."""
    try:
        record = read_json(path)
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def read_sealed(path: Path) -> dict[str, Any]:
    """Read a record, which is taken as empty unless it is exactly as `write_sealed` left it."""
    record = read_json_or_empty(path)
    seal = record.pop("seal", None)
    return record if seal == digest(record) else {}


def write_sealed(path: Path, record: Mapping[str, object]) -> None:
    """Write a record with its own digest, so that any later change to it shows."""
    write_json(path, {**record, "seal": digest(record)})


def digest(value: object) -> str:
    """The sha256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> list[int]:
    """Give numbers that change whenever the file does. Unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def user_cache() -> Path:
    """The usual folder for caches, or one in the working folder where that cannot be written."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    try:
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except OSError:
        return Path(".snakemake/cache").absolute()
    return usual


def link(source: Path, target: Path) -> None:
    """Give a file a second name, in place of whatever has that name."""
    if target.exists() and target.samefile(source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # a file system without hard links
        with source.open("rb") as original, atomic(target) as copy:
            shutil.copyfileobj(original, copy)


def try_lock(path: Path) -> BaseFileLock | None:
    """Take an exclusive lock that ends with its release or its process. Gives None while another holds it."""
    try:
        return _lock(path).acquire(blocking=False).lock
    except Timeout:
        return None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise TensorbitError(
            f"The file system of {path.parent} has no file locks (flock). Mount it with them, as with Lustre's "
            "`-o flock`, or use a folder on another disk."
        ) from error


def wait_for_lock(path: Path) -> BaseFileLock:
    if lock := try_lock(path):
        return lock
    say("Waiting for the same job of an earlier run, which is still working.")
    return _lock(path).acquire().lock


def _lock(path: Path) -> BaseFileLock:
    # A soft lock would outlive `kill -9`.
    return FileLock(path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)


@contextmanager
def holding(lock: BaseFileLock) -> Iterator[None]:
    """Release a lock that is already held when the block ends."""
    try:
        yield
    finally:
        lock.release()
