"""Start Snakemake in this process, for one graph."""

import asyncio
import io
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import user_cache
from tensorbit.driver.console import SNAKEMAKE, only_errors
from tensorbit.errors import TensorbitError
from tensorbit.pipeline.session import Session


@dataclass
class Launch:
    """What the Snakefile is given, and what it leaves."""

    arguments: list[str]  # Snakemake's
    settings: dict[str, Any] = field(default_factory=dict)  # which override its config
    is_sequel: bool = False  # whether it follows a corrected plan
    session: Session | None = None
    pending: list[str] | None = None  # the jobs that a dry run found


CURRENT: ContextVar[Launch | None] = ContextVar("launch", default=None)  # None under plain `snakemake`


class Refusal(BaseException):
    """Carries an error out through Snakemake, which would catch an Exception and print a traceback."""

    def __init__(self, error: TensorbitError) -> None:
        self.error = error


def start(launch: Launch) -> Launch:
    from snakemake import cli
    from snakemake.exceptions import CliException, WorkflowError
    from snakemake_interface_common.exceptions import ApiError

    complaints = io.StringIO()
    with _lent_process(launch):
        with redirect_stderr(complaints):  # the parser also announces the profile there
            try:
                parser, options = cli.parse_args(launch.arguments)
            except SystemExit as stop:
                if not stop.code:
                    raise
                raise TensorbitError(complaints.getvalue().rpartition("error: ")[2].strip()) from None
        try:
            succeeded = cli.args_to_api(options, parser)
        except Refusal as refusal:
            raise refusal.error from None
        except (CliException, ApiError, WorkflowError) as error:
            raise TensorbitError(str(error)) from None
    if not succeeded:
        raise TensorbitError("Snakemake stopped, for the reason that it gives above.")
    return launch


@contextmanager
def _lent_process(launch: Launch) -> Iterator[None]:
    """Snakemake takes the process for its own. The caller gets back its event loop, its signals and its environment."""
    environment = dict(os.environ)
    on_termination = signal.getsignal(signal.SIGTERM)
    raises_in_logging = logging.raiseExceptions
    # A notebook's loop waits for this call anyway, and Snakemake refuses to start its own beside one.
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    current = CURRENT.set(launch)
    SNAKEMAKE.addFilter(only_errors)
    _lend_a_cache()
    try:
        yield
    finally:
        CURRENT.reset(current)
        asyncio._set_running_loop(loop)
        logging.raiseExceptions = raises_in_logging
        if threading.current_thread() is threading.main_thread() and on_termination is not None:
            signal.signal(signal.SIGTERM, on_termination)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _lend_a_cache() -> None:
    """Snakemake insists on a cache in the home folder, which a container may not let it write."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    if user_cache() != usual:
        os.environ.setdefault("HF_HOME", str(usual / "huggingface"))  # a login there still counts
        os.environ["XDG_CACHE_HOME"] = str(user_cache())
