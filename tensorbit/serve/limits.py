"""What one server takes on."""

from dataclasses import dataclass

from tensorbit.serve.refusal import Refusal


@dataclass(frozen=True)
class Limits:
    parallel: int = 16  # answers that run at once
    queue: int = 64  # that wait
    body_bytes: int = 1 << 20
    cache_bytes: int = 4096 << 20
    max_tokens: int = 2048  # of a chat that names no limit

    def busy(self) -> Refusal:
        return Refusal(429, f"The queue is full, at its limit of {self.queue}. Try again shortly.", code="queue_full")
