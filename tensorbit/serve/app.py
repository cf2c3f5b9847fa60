"""The routes of the server."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorbit.errors import SchemaError, TensorbitError, TooLong, say
from tensorbit.models import tasks
from tensorbit.runtime.generation import TokenOutput
from tensorbit.runtime.runner import Runner
from tensorbit.serve.batcher import Batcher, Task
from tensorbit.serve.inference import Inference
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.metrics import CountRequests, Metrics
from tensorbit.serve.model_files import ModelFiles
from tensorbit.serve.replies import Reply, Update
from tensorbit.serve.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    EncoderRequest,
    RequestT,
    RerankRequest,
    parse,
)
from tensorbit.serve.responses.reply import ResponsesReply
from tensorbit.serve.responses.request import ResponsesRequest

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

AnyReply = Reply | ResponsesReply


class Service:
    """The handlers of the routes, and the state that they share."""

    def __init__(self, runner: Runner, name: str, limits: Limits, api_key: str | None) -> None:
        self.runner = runner
        self.name = name
        self.limits = limits
        self.api_key = api_key
        self.model_files = ModelFiles(runner.store.mapper.whole_files)
        self.metrics = Metrics(running=self._running, waiting=self._waiting)
        self.inference = Inference(runner, name, limits)
        self.batcher = Batcher(runner, limits, self.metrics)
        self.watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self.encoder_thread = ThreadPoolExecutor(1)
        self.encoder_requests = 0  # that run or wait
        self.model_card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tensorbit"}

    def _running(self) -> int:
        return len(self.batcher.scheduler.running) + min(self.encoder_requests, 1)

    def _waiting(self) -> int:
        return len(self.batcher.scheduler.waiting) + max(self.encoder_requests - 1, 0)

    async def authorize(self, http: Request) -> None:
        if not self.api_key:
            return
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), self.api_key.encode()):
            raise APIError(401, "Send the server's API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def health(self) -> Response:
        try:
            self.model_files.require_unchanged()
        except APIError as error:
            return _json({"status": "unhealthy", **error.body()}, error.status)
        return _json({"status": "ok", "running": self._running(), "waiting": self._waiting()})

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def list_models(self) -> Response:
        return _json({"object": "list", "data": [self.model_card]})

    async def retrieve_model(self, name: str) -> Response:
        self._require_name(name)
        return _json(self.model_card)

    async def chat(self, http: Request) -> Response:
        request = await self._read(http, ChatRequest)
        return await self._generate(http, await asyncio.to_thread(self.inference.chat, request))

    async def respond(self, http: Request) -> Response:
        request = await self._read(http, ResponsesRequest)
        chat = await asyncio.to_thread(self.inference.chat, request.as_chat())
        return await self._generate(http, ResponsesReply(request, chat))

    async def complete(self, http: Request) -> Response:
        request = await self._read(http, CompletionRequest)
        return await self._generate(http, await asyncio.to_thread(self.inference.complete, request))

    async def embeddings(self, http: Request) -> Response:
        return await self._encode(http, await self._read(http, EmbeddingRequest), tasks.EMBEDDINGS)

    async def rerank(self, http: Request) -> Response:
        return await self._encode(http, await self._read(http, RerankRequest), tasks.SCORES)

    async def _encode(self, http: Request, request: EncoderRequest, task: str) -> Response:
        self.runner.require(task)
        from tensorbit.serve import encoding  # which imports torch, as only such a model has done

        if self.encoder_requests > self.limits.queue:
            raise self.limits.queue_full()
        if request.truncate is None:
            request.truncate = self.limits.truncate
        self.encoder_requests += 1
        disconnect = asyncio.create_task(_wait_for_disconnect(http))
        try:
            work = self.encoder_thread.submit(encoding.answer, self.runner, request, self.name, disconnect.done)
            body = await asyncio.wrap_future(work)
        finally:
            self.encoder_requests -= 1
            disconnect.cancel()
        self.metrics.prompt_tokens.inc(body["usage"]["prompt_tokens"])
        return _json(body)

    def _require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise APIError(404, f"There is no such model. This server has {self.name}.", "model", "model_not_found")

    async def _read(self, http: Request, kind: type[RequestT]) -> RequestT:
        limit = self.limits.body_bytes
        too_large = APIError(413, f"The body is above the limit of {limit} bytes.", code="request_too_large")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in http.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        self.model_files.require_unchanged()
        request = parse(kind, bytes(body))
        self._require_name(request.model)
        return request

    async def _generate(self, http: Request, reply: AnyReply) -> Response:
        stream = reply.request.stream
        queue: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(choice: int, outputs: list[TokenOutput], finished: bool) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, Update(choice, outputs, finished))

        answers = [
            Task(generation, partial(deliver, choice), stream) for choice, generation in enumerate(reply.generations)
        ]
        self.batcher.submit(answers)
        watcher = asyncio.create_task(_abort_on_disconnect(http, answers))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)

        if stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(reply, queue), media_type="text/event-stream", headers=headers)
        updates = [update async for update in _updates(reply, queue)]
        return await asyncio.to_thread(lambda: _json(reply.whole(updates)))  # many log-probabilities take seconds


def _json(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Written in ASCII, since a model may spell half of a surrogate pair, which UTF-8 cannot hold."""
    return Response(json.dumps(body, separators=(",", ":"), allow_nan=False), status, headers, "application/json")


async def _wait_for_disconnect(http: Request) -> None:
    """Return once the client has hung up, or the reply has ended."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _abort_on_disconnect(http: Request, answers: list[Task]) -> None:
    await _wait_for_disconnect(http)
    for answer in answers:
        answer.generation.aborted = True


def _failure(error: Exception) -> APIError:
    """Explain why a generation failed. Only our own messages are passed on, since another might quote a prompt."""
    if isinstance(error, TensorbitError):
        return APIError(400 if isinstance(error, SchemaError) else 500, str(error))
    say(f"error: an answer failed with {type(error).__name__}.")
    return APIError(500, f"The model failed with {type(error).__name__}.")


async def _updates(reply: AnyReply, queue: asyncio.Queue[Update]) -> AsyncIterator[Update]:
    """Yield updates until every choice has finished."""
    unfinished = len(reply.generations)
    while unfinished:
        update = await queue.get()
        if error := reply.generations[update.choice].error:
            raise _failure(error)
        if update.finished:
            unfinished -= 1
        yield update


async def _events(reply: AnyReply, queue: asyncio.Queue[Update]) -> AsyncIterator[str]:
    """Yield a streamed reply as server-sent events."""
    for event in reply.first_events():
        yield event
    try:
        async for update in _updates(reply, queue):
            for event in reply.events(update):
                yield event
            await asyncio.sleep(0)  # a queue that is full never lets other requests have a turn
    except APIError as error:
        yield reply.error_event(error)
        return
    for event in reply.last_events():
        yield event


def _as_api_error(error: Exception) -> APIError:
    match error:
        case APIError():
            return error
        case HTTPException():
            return APIError(error.status_code, f"{error.detail}.")
        case TooLong():
            return APIError(400, str(error), code="context_length_exceeded")
        case TensorbitError() | ClientDisconnect():
            return APIError(400, str(error))
    return APIError(500, f"The server failed with {type(error).__name__}.")


async def _error_response(_: Request, cause: Exception) -> Response:
    error = _as_api_error(cause)
    return _json(error.body(), error.status, ERROR_HEADERS.get(error.status))


def make_app(runner: Runner, name: str, limits: Limits, api_key: str | None) -> FastAPI:
    service = Service(runner, name, limits, api_key)
    app = FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    for method, route, handler in (
        ("GET", "/metrics", service.scrape),
        ("GET", "/v1/models", service.list_models),
        ("GET", "/v1/models/{name:path}", service.retrieve_model),
        ("POST", "/v1/chat/completions", service.chat),
        ("POST", "/v1/responses", service.respond),
        ("POST", "/v1/completions", service.complete),
        ("POST", "/v1/embeddings", service.embeddings),
        ("POST", "/v1/rerank", service.rerank),
    ):
        app.add_api_route(route, handler, methods=[method], dependencies=[Depends(service.authorize)])
    app.add_middleware(CountRequests, metrics=service.metrics)
    for kind in (APIError, HTTPException, TensorbitError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app
