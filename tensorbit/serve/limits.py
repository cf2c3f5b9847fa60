"""The limits of a server, and the error that refuses a request in the shape that OpenAI's clients read."""

from dataclasses import dataclass
from typing import TypedDict

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ErrorInfo(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, ErrorInfo]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": ErrorInfo(message=str(self), type=kind, param=self.param, code=self.code)}


@dataclass(frozen=True)
class Limits:
    """What one server takes on."""

    parallel: int = 16  # answers that run at once
    queue: int = 64  # answers that wait
    body_bytes: int = 1 << 20
    cache_bytes: int = 4096 << 20
    max_tokens: int = 2048  # of a chat that names no limit
    truncate: bool = False  # whether a text that is too long for an encoder is cut, unless its request says

    def queue_full(self) -> APIError:
        return APIError(429, f"The queue is full, at its limit of {self.queue}. Try again shortly.", code="queue_full")
