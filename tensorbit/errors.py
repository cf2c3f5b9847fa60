"""The one exception that users see, and the translation of resource failures into it."""

import difflib
import errno
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

# The exit statuses of the commands that have gates.
MISSED_GATE = 1
BAD_INPUT = 2  # or any other failure

# A job adds its log file here.
LOG = logging.Logger("tensorbit")
LOG.addHandler(logging.NullHandler())
SHORT_WRITE = re.compile(r"^\d+ requested and \d+ written|^Not enough free space")  # numpy gives no errno


class TensorbitError(Exception):
    """Bad input or a failed check. The message says what is wrong and what to do next."""


class TooLong(TensorbitError):
    """A text has more tokens than the model's context."""


class SchemaError(TensorbitError):
    """A JSON schema is invalid, too large, or not supported."""


class DiskFull(TensorbitError):
    def __str__(self) -> str:
        return "The disk is full. Free some space and run the same command again: finished work is kept."


def say(message: str) -> None:
    """Tell the user something on stderr, leaving stdout to results."""
    with suppress(OSError):  # it may lead to a full disk
        print(message, file=sys.stderr, flush=True)
    LOG.warning("%s", message)


def warn(message: str) -> None:
    say(f"warning: {message}")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that names the nearest choice, or all of them when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if near:
        return f"Did you mean {by_lower[near[0]]}?"
    return f"Choose from {', '.join(by_lower.values())}."


def first_line(error: BaseException) -> str:
    """Shorten a library's error, to quote it in one of ours."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:300]


def as_text(data: bytes, what: object) -> str:
    """Decode bytes that their format defines as UTF-8. An error calls them `what`."""
    try:
        return data.decode()
    except UnicodeError as error:
        raise TensorbitError(f"{what} is not valid UTF-8. Save it as that.") from error


@contextmanager
def explained() -> Iterator[None]:
    """Turn a full disk, exhausted memory or an unusable path into a TensorbitError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or SHORT_WRITE.search(str(error)):
            raise DiskFull from error
        where = f"{error.filename}: " if error.filename else ""
        raise TensorbitError(f"{where}{error.strerror or first_line(error)}.") from error
    except Exception as error:
        text = str(error).lower().replace("_", " ")
        if not isinstance(error, TensorbitError) and "no space left on device" in text:  # as compiled libraries say
            raise DiskFull from error
        if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
            memory = "GPU memory" if "cuda" in text else "memory"
            raise TensorbitError(
                f"Out of {memory}. Finished blocks are kept: free some "
                "memory and run the same command to go on, or lower sequence_length or calibration_samples."
            ) from error
        raise
