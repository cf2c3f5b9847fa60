"""Refuse an output that would destroy an input, or another model."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tensorbit.errors import TensorbitError
from tensorbit.formats.diff import compare
from tensorbit.formats.opening import open_store
from tensorbit.formats.store import Store

READ_FROM_FOLDERS = (".tbm", ".tb", ".safetensors", ".json", ".txt", ".model", ".jinja")


def require_apart(output: Path, inputs: Iterable[Store | Path | None]) -> None:
    """Refuse an output that is an input, under any of its names. A folder stands for the files that a reader takes."""
    if not output.exists():
        return
    for source in inputs:
        if source is None:
            continue
        path = source.path if isinstance(source, Store) else source
        files = [file for file in path.glob("*") if file.suffix in READ_FROM_FOLDERS] or [path]
        if any(file.exists() and output.samefile(file) for file in files):
            raise TensorbitError(f"{output} is one of the inputs. Choose another output.")


def require_replaceable(output: Path, model: Store, force: bool) -> None:
    """Refuse to replace a file unless it holds the same model, as it does when a command is repeated."""
    if force or not output.is_file() or not output.stat().st_size:
        return
    with suppress(TensorbitError):
        if all(difference.same for difference in compare(open_store(output), model, 0)):
            return
    raise occupied(output)


def occupied(output: Path) -> TensorbitError:
    return TensorbitError(f"{output} holds another model, or something else. Choose another output, or add --force.")
