"""Open a text file as people save it: compressed or not, in any Unicode encoding, with any line ends."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyzstd

from tensorbit.errors import TensorbitError

UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
SAMPLE = 1 << 16
COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw:
        kind = COMPRESSED.get(raw.peek(2)[:2])
        try:
            file: Any = gzip.open(raw) if kind == "gzip" else pyzstd.open(raw) if kind else raw  # noqa: SIM115
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile, pyzstd.ZstdError) as error:
            raise TensorbitError(f"{path} is a damaged {kind} file. Copy it again.") from error


def _sample(file: IO[bytes]) -> bytes:
    """The start of a file, up to a byte that continues no character in any of the encodings."""
    head = file.read(SAMPLE + 256)
    file.seek(0)
    cuts = (
        at
        for at in range(SAMPLE, len(head) - 1, 4)
        if head[at] >> 6 != 2 and 0x37 not in (head[at] >> 2, head[at + 1] >> 2)
    )
    return head[: next(cuts, len(head))]


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    refusal = TensorbitError(
        f"{path} is not valid UTF-8, UTF-16 or UTF-32: it is binary, or in an encoding that cannot be told "
        "(Windows-1252, perhaps). Save it as UTF-8."
    )
    with open_bytes(path) as file:
        found = charset_normalizer.from_bytes(_sample(file), cp_isolation=UNICODE).best()
        if found is None or "\0" in str(found):
            raise refusal
        try:
            yield io.TextIOWrapper(file, "utf_8_sig" if found.encoding == "utf_8" else found.encoding)
        except UnicodeError as error:
            raise refusal from error
