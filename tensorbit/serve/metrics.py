"""What /metrics gives Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

FIRST_TOKEN_BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120  # seconds


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tensorbit_requests", "Requests, by route and HTTP status.", ("route", "status"), registry=registry
        )
        self.prompt_tokens = Counter("tensorbit_prompt_tokens", "Tokens read.", registry=registry)
        self.generated_tokens = Counter("tensorbit_generated_tokens", "Tokens written.", registry=registry)
        self.guesses = Counter("tensorbit_guesses", "Tokens that were guessed and checked.", registry=registry)
        self.kept_guesses = Counter("tensorbit_kept_guesses", "Guesses that were right.", registry=registry)
        self.first_token_seconds = Histogram(
            "tensorbit_time_to_first_token_seconds",
            "From joining the queue to an answer's first token.",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        Gauge("tensorbit_running", "Answers that are being computed.", registry=registry).set_function(running)
        Gauge("tensorbit_queue_waiting", "Answers that wait for their turn.", registry=registry).set_function(waiting)


class CountRequests:
    """Middleware that counts each reply as it starts."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app = app
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "unknown")  # never the path that a client made up
                self.metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        await self.app(scope, receive, count_and_send)
