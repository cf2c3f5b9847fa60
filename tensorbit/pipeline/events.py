"""How a job tells the run what became of it: by the name of one file in the work folder.

Renaming a file takes no space, so this works on a full disk, and on a cluster.
"""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from tensorbit.storage import WORK, Folder


class State(StrEnum):
    RUNNING = "running"  # if the job has ended all the same, it was killed. If it crashed, the file says where.
    FAILED = "failed"  # the file holds the message
    DISK_FULL = "disk-full"
    INTERRUPTED = "interrupted"


class Event(NamedTuple):
    folder: str
    state: State
    message: str


def event_file(results: Folder, folder: str, state: State) -> Path:
    return results.root / WORK / f"{folder}.{state}"


def announce(results: Folder, folder: str, state: State, message: str = "") -> None:
    """Replace the job's earlier event."""
    path = event_file(results, folder, state)
    if earlier := last_event(results, folder):
        event_file(results, folder, earlier.state).replace(path)
    path.write_text(message, "utf-8", "backslashreplace")


def last_event(results: Folder, folder: str) -> Event | None:
    """None for a job that has not started, or has finished."""
    for state in State:
        path = event_file(results, folder, state)
        if path.is_file():
            return Event(folder, state, path.read_text("utf-8", "replace"))
    return None


def _step_file(results: Folder, folder: str) -> Path:
    return results.root / WORK / f"{folder}.step"


def assign_step(results: Folder, folder: str, number: int) -> None:
    """Leave a job the number under which the run has announced it, for its own lines of progress."""
    with suppress(OSError):  # the job finds a full disk itself
        _step_file(results, folder).parent.mkdir(parents=True, exist_ok=True)
        _step_file(results, folder).write_text(str(number))


def assigned_step(results: Folder, folder: str) -> str:
    """Empty if it has none."""
    try:
        return _step_file(results, folder).read_text()
    except OSError:
        return ""


def forget(results: Folder, folder: str) -> None:
    _step_file(results, folder).unlink(missing_ok=True)
    for state in State:
        event_file(results, folder, state).unlink(missing_ok=True)
