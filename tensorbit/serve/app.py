"""The routes of the server."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorbit.errors import TensorbitError, TooLong
from tensorbit.models.token_bytes import TokenBytes
from tensorbit.runtime.generation import TokenOutput
from tensorbit.runtime.runner import Runner
from tensorbit.serve.batcher import Batcher, Task
from tensorbit.serve.inference import embed, make_generations
from tensorbit.serve.limits import APIError, Limits
from tensorbit.serve.replies import Reply
from tensorbit.serve.requests import ChatRequest, CompletionRequest, EmbeddingRequest, RequestT, parse

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Update(NamedTuple):
    """What the batcher's thread hands to the event loop."""

    choice: int
    outputs: list[TokenOutput]
    finished: bool


class Service:
    """The handlers of the routes, and the state that they share."""

    def __init__(self, runner: Runner, name: str, limits: Limits, api_key: str | None) -> None:
        self.runner = runner
        self.name = name
        self.limits = limits
        self.api_key = api_key
        self.batcher = Batcher(runner.engine, limits)
        self.watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self.embedding_thread = ThreadPoolExecutor(1)
        self.embedding_requests = 0  # that run or wait
        self.model_card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tensorbit"}

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self.runner.vocabulary.tokenizer)

    async def authorize(self, http: Request) -> None:
        if not self.api_key:
            return
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), self.api_key.encode()):
            raise APIError(401, "Send the server's API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def health(self) -> Response:
        status = {"status": "ok", "running": len(self.batcher.running), "waiting": len(self.batcher.waiting)}
        return JSONResponse(status)

    async def list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self.model_card]})

    async def retrieve_model(self, name: str) -> Response:
        self._require_name(name)
        return JSONResponse(self.model_card)

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, await self._read(http, ChatRequest))

    async def complete(self, http: Request) -> Response:
        return await self._generate(http, await self._read(http, CompletionRequest))

    async def embeddings(self, http: Request) -> Response:
        request = await self._read(http, EmbeddingRequest)
        if self.embedding_requests > self.limits.queue:
            raise self.limits.queue_full()
        self.embedding_requests += 1
        disconnect = asyncio.create_task(_wait_for_disconnect(http))
        try:
            work = self.embedding_thread.submit(embed, self.runner, request, self.name, disconnect.done)
            return JSONResponse(await asyncio.wrap_future(work))
        finally:
            self.embedding_requests -= 1
            disconnect.cancel()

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
        request = parse(kind, bytes(body))
        self._require_name(request.model)
        return request

    async def _generate(self, http: Request, request: ChatRequest | CompletionRequest) -> Response:
        generations = await asyncio.to_thread(make_generations, self.runner, request, self.limits)
        reply = Reply(request, generations, self.name, self.token_bytes)
        queue: asyncio.Queue[Update] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(choice: int, outputs: list[TokenOutput], finished: bool) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, Update(choice, outputs, finished))

        tasks = [
            Task(generation, partial(deliver, choice), request.stream) for choice, generation in enumerate(generations)
        ]
        self.batcher.submit(tasks)
        watcher = asyncio.create_task(_abort_on_disconnect(http, tasks))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)

        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(reply, queue), media_type="text/event-stream", headers=headers)
        updates = [update async for update in _updates(reply, queue)]
        updates.sort(key=lambda update: update.choice)
        return JSONResponse(reply.body([reply.choice(*update) for update in updates], with_usage=True))


async def _wait_for_disconnect(http: Request) -> None:
    """Return once the client has hung up, or the reply has ended."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _abort_on_disconnect(http: Request, tasks: list[Task]) -> None:
    await _wait_for_disconnect(http)
    for task in tasks:
        task.aborted = True


async def _updates(reply: Reply, queue: asyncio.Queue[Update]) -> AsyncIterator[Update]:
    """Yield updates until every choice has finished."""
    unfinished = len(reply.generations)
    while unfinished:
        update = await queue.get()
        if error := reply.generations[update.choice].error:
            raise APIError(500, str(error))
        if update.finished:
            unfinished -= 1
        yield update


async def _events(reply: Reply, queue: asyncio.Queue[Update]) -> AsyncIterator[str]:
    """Yield a streamed reply as server-sent events."""

    def event(body: object) -> str:
        return f"data: {json.dumps(body)}\n\n"

    try:
        async for choice, outputs, finished in _updates(reply, queue):
            if outputs:
                yield event(reply.body([reply.choice(choice, outputs, finished=False)]))
            if finished:
                yield event(reply.body([reply.choice(choice, [], finished=True)]))
    except APIError as error:
        yield event(error.body())
        return
    if reply.request.stream_options.include_usage:
        yield event(reply.body([], with_usage=True))
    yield "data: [DONE]\n\n"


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
    return JSONResponse(error.body(), error.status, ERROR_HEADERS.get(error.status))


def make_app(runner: Runner, name: str, limits: Limits, api_key: str | None) -> FastAPI:
    service = Service(runner, name, limits, api_key)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(service.authorize)])
    v1.get("/models")(service.list_models)
    v1.get("/models/{name:path}")(service.retrieve_model)
    v1.post("/chat/completions")(service.chat)
    v1.post("/completions")(service.complete)
    v1.post("/embeddings")(service.embeddings)
    app = FastAPI(openapi_url=None)
    app.include_router(v1)
    app.get("/health")(service.health)
    for kind in (APIError, HTTPException, TensorbitError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app
