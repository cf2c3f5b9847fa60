"""uvicorn's server, with a deadline for its shutdown."""

import os
import threading
from types import FrameType

import uvicorn
from fastapi import FastAPI

from tensorbit.errors import say


class Server(uvicorn.Server):
    """A first signal lets accepted requests finish. The deadline, or a second signal, ends the process."""

    def __init__(self, app: FastAPI, shutdown_seconds: float) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False))
        self._deadline = threading.Timer(shutdown_seconds, _exit_now)
        self._deadline.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self._deadline.start()
        elif self.server_state.connections:
            _exit_now()
        super().handle_exit(sig, frame)


def _exit_now() -> None:
    """Nothing is waited for, since neither a client that reads nothing nor a step of the model can be hurried."""
    say("Stopping now. Requests that have not finished are dropped.")
    os._exit(0)
