"""Open a text file as people save it: gzipped or not, in any Unicode encoding, with any line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tensorbit.errors import TensorbitError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw:
        try:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TensorbitError(f"{path} is a damaged gzip file. Copy it again.") from error


def _encoding(start: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < len(start) / 64:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        raise TensorbitError(f"{path} is binary, or in an encoding that cannot be told. Save it as UTF-8 text.")
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        encoding = _encoding(file.read(4096), path)
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            raise TensorbitError(
                f"{path} is not valid {encoding.removesuffix('-sig').upper()}, and its encoding cannot be told "
                "(Windows-1252, perhaps). Save it as UTF-8."
            ) from error
