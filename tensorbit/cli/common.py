"""What the commands share: flag parsing that suggests, and errors without tracebacks."""

import argparse
import dataclasses
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import tensorbit
from tensorbit.devices import DEVICES
from tensorbit.errors import TensorbitError, explained, say, suggest
from tensorbit.progress import printable, tolerate_any_locale


class Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, and suggests the nearest flag for one that it does not know."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--version", action="version", version=f"%(prog)s {tensorbit.__version__}")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags = self._option_string_actions
        for word in arguments:
            if word == "--":
                break
            flag = word.partition("=")[0]
            looks_like_flag = flag.startswith("--") and flag != "--" and " " not in flag
            if looks_like_flag and flag not in flags:
                self.error(f"unknown flag {flag}. {suggest(flag, flags)}")
        return self.parse_args(arguments)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown ~user)


def add_side_files(parser: Parser) -> None:
    """Add the flags that supply a config and a tokenizer to a file without them."""
    parser.add_argument("--config", type=path, help="the source's config.json or folder, for a file that lacks it")
    parser.add_argument("--tokenizer", type=path, help="the source's tokenizer.json or folder, likewise")


def add_runtime(parser: Parser) -> None:
    parser.add_argument("--threads", type=int, help="default: all cores, up to 16")
    parser.add_argument("--device", choices=DEVICES, default="cpu")


def add_draft(parser: Parser) -> None:
    text = "a smaller model with the same tokenizer, which guesses tokens; `none` guesses none (default: from the text)"
    parser.add_argument("--draft", metavar="FILE", help=text)


def add_evaluation(parser: Parser) -> None:
    text = "the output of `tensorbit eval --json`, for the card (default: the report beside the model)"
    parser.add_argument("--evaluation", type=path, metavar="FILE", help=text)


def add_force(parser: Parser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an output that holds another model")


def print_json(fields: Mapping[str, object]) -> None:
    """A command's result, as one object."""
    print(json.dumps(_as_json({"ok": True, **fields})), flush=True)


def _as_json(value: object) -> object:
    """NaN and infinity, which JSON lacks, become null."""
    if dataclasses.is_dataclass(value):
        return _as_json(vars(value))
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


@contextmanager
def json_on_failure(wanted: bool) -> Iterator[None]:
    """Print a failure as a JSON object too, if JSON is `wanted`."""
    try:
        with explained():
            yield
    except TensorbitError as error:
        if wanted:
            print(json.dumps({"ok": False, "error": str(error)}))
        raise


def guarded(command: Callable[[], int | None], trouble: int = 1) -> int:
    """Run a command and return its exit status, which is `trouble` after an error."""
    tolerate_any_locale()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with explained():
            status = command() or 0
            sys.stdout.flush()
            return status
    except TensorbitError as error:
        say(printable(f"error: {error}"))
        return trouble
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
