"""Say in one message why a run failed, from its jobs' last events."""

import tempfile

from tensorbit.errors import DiskFull, TensorbitError, explained
from tensorbit.pipeline import events
from tensorbit.pipeline.events import State
from tensorbit.pipeline.session import Session

AGAIN = "Run the same command to go on: finished work is kept."
INTERRUPTED = f"Interrupted. {AGAIN}"


def cause_of_failure(session: Session, job_failed: bool) -> str | None:
    """None if it is not of the jobs' making."""
    if not session.lock:
        return None
    unfinished = [event for folder in session.started if (event := events.last_event(session.results, folder))]
    states = {event.state for event in unfinished}
    if messages := [event.message for event in unfinished if event.state == State.FAILED and event.message]:
        return "\nerror: ".join(dict.fromkeys(messages))
    if State.DISK_FULL in states or _disk_is_full(session):
        return str(DiskFull())
    if State.INTERRUPTED in states:
        return INTERRUPTED
    for event in unfinished:
        if job_failed and event.state == State.RUNNING:
            return _death(session, event)
    return None


def _death(session: Session, event: events.Event) -> str:
    stage = session.graph.jobs[event.folder].stage
    if event.message:
        crash_report = events.event_file(session.results, event.folder, event.state)
        return f"{stage} crashed: {event.message.splitlines()[0]}. {crash_report} has the details."
    wanted = "memory or time" if session.cluster else "memory"
    return f"{stage} was killed, most likely for want of {wanted}. Free some, or lower sequence_length. {AGAIN}"


def _disk_is_full(session: Session) -> bool:
    """Snakemake writes in the working folder."""
    try:
        for folder in (session.results.root, "."):
            with explained(), tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(1 << 16))
    except TensorbitError as error:
        return isinstance(error, DiskFull)
    return False
