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
    """An input folder stands for the files in it that a reader takes, under any of their names."""
    for given in inputs if output.exists() else ():
        path = given.path if isinstance(given, Store) else given
        files = [] if path is None else [x for x in path.glob("*") if x.suffix in READ_FROM_FOLDERS] or [path]
        if any(file.exists() and output.samefile(file) for file in files):
            raise TensorbitError(f"{output} is one of the inputs. Choose another output.")


def require_replaceable(output: Path, model: Store, force: bool) -> None:
    """A file may be replaced by the same model, so that a command can be repeated."""
    if force or not output.is_file() or not output.stat().st_size:
        return
    with suppress(TensorbitError):
        if all(found.same for found in compare(open_store(output), model, 0)):
            return
    raise occupied(output)


def occupied(output: Path) -> TensorbitError:
    return TensorbitError(f"{output} holds another model, or something else. Choose another output, or add --force.")
