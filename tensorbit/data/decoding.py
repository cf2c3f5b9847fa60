"""Open a text file as people save it: compressed or not, in any Unicode encoding, with any line ends."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import charset_normalizer
import pyzstd

from tensorbit.errors import TensorbitError

UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
SAMPLE_BYTES = 1 << 16  # what the encoding is told from
COMPRESSION_BY_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}
UTF8_CONTINUATION = range(0x80, 0xC0)
UTF16_LOW_SURROGATE = range(0xDC, 0xE0)  # its high byte


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if its first bytes say so."""
    with path.open("rb") as raw:
        kind = COMPRESSION_BY_MAGIC.get(raw.peek(2)[:2])
        try:
            if kind == "gzip":
                yield cast(IO[bytes], gzip.GzipFile(fileobj=raw))
            elif kind == "zstd":
                yield cast(IO[bytes], pyzstd.ZstdFile(raw))
            else:
                yield raw
        except (EOFError, zlib.error, gzip.BadGzipFile, pyzstd.ZstdError) as error:
            raise TensorbitError(f"{path} is a damaged {kind} file. Copy it again.") from error


def _sample(file: IO[bytes]) -> bytes:
    """Read the start of a file, up to a place that is inside no character in any of the encodings."""
    head = file.read(SAMPLE_BYTES + 256)
    file.seek(0)
    for cut in range(SAMPLE_BYTES, len(head) - 1, 4):
        first, second = head[cut : cut + 2]
        if first not in UTF8_CONTINUATION and first not in UTF16_LOW_SURROGATE and second not in UTF16_LOW_SURROGATE:
            return head[:cut]
    return head


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    refusal = TensorbitError(
        f"{path} is not valid UTF-8, UTF-16 or UTF-32: it is binary, or in an encoding that cannot be told "
        "(Windows-1252, perhaps). Save it as UTF-8."
    )
    with open_bytes(path) as file:
        detected = charset_normalizer.from_bytes(_sample(file), cp_isolation=UNICODE).best()
        if detected is None or "\0" in str(detected):
            raise refusal
        encoding = "utf_8_sig" if detected.encoding == "utf_8" else detected.encoding
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            raise refusal from error
