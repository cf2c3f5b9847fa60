"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorbit.errors import TensorbitError, TooLong
from tensorbit.models.spelling import Spelling
from tensorbit.runtime.generation import Piece
from tensorbit.runtime.runner import Runner
from tensorbit.serve.batcher import Batcher, Ticket
from tensorbit.serve.embeddings import embed
from tensorbit.serve.limits import Limits
from tensorbit.serve.planning import plan
from tensorbit.serve.refusal import Refusal
from tensorbit.serve.replies import Reply
from tensorbit.serve.requests import Chat, Completion, Embedding, R, parse

Update = tuple[int, list[Piece], bool]  # a choice's index, its new pieces, and whether they are its last


class Service:
    def __init__(self, model: Runner, name: str, limits: Limits, key: str | None) -> None:
        self.model, self.name, self.limits, self.key = model, name, limits, key
        self.batcher, self.watchers = Batcher(model.engine, limits), set[asyncio.Task]()
        self.embedder, self.embedding = ThreadPoolExecutor(1), 0  # and how many requests it has
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tensorbit"}

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.model.vocabulary.tokenizer)

    async def authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), self.key.encode())
        ):
            raise Refusal(401, "Send the server's API key, as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def health(self) -> Response:
        return JSONResponse(
            {"status": "ok", "running": len(self.batcher.running), "waiting": len(self.batcher.waiting)}
        )

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self.card]})

    async def one_model(self, name: str) -> Response:
        self._require_name(name)
        return JSONResponse(self.card)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, await self._read(request, Chat))

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, await self._read(request, Completion))

    async def embeddings(self, request: Request) -> Response:
        asked = await self._read(request, Embedding)
        if self.embedding > self.limits.queue:
            raise self.limits.busy()
        self.embedding, watcher = self.embedding + 1, asyncio.create_task(_drop_on_hang_up(request, []))
        try:
            work = self.embedder.submit(embed, self.model, asked, self.name, watcher.done)
            return JSONResponse(await asyncio.wrap_future(work))
        finally:
            self.embedding -= 1
            watcher.cancel()

    def _require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"There is no such model. This server has {self.name}.", "model", "model_not_found")

    async def _read(self, request: Request, kind: type[R]) -> R:
        body, most = bytearray(), self.limits.body_bytes
        too_large = Refusal(413, f"The body is above the limit of {most} bytes.", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
        asked = parse(kind, bytes(body))
        self._require_name(asked.model)
        return asked

    async def _generate(self, request: Request, asked: Chat | Completion) -> Response:
        generations = await asyncio.to_thread(plan, self.model, asked, self.limits)
        reply, queue, loop = (
            Reply(asked, generations, self.name, self.spelling),
            asyncio.Queue[Update](),
            asyncio.get_running_loop(),
        )

        def deliver(index: int, pieces: list[Piece], last: bool) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, (index, pieces, last))

        tickets = [Ticket(x, partial(deliver, index), asked.stream) for index, x in enumerate(generations)]
        self.batcher.submit(tickets)
        self.watchers.add(watcher := asyncio.create_task(_drop_on_hang_up(request, tickets)))
        watcher.add_done_callback(self.watchers.discard)
        if asked.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(reply, queue), media_type="text/event-stream", headers=headers)
        choices = [reply.choice(*update) for update in sorted([update async for update in _updates(reply, queue)])]
        return JSONResponse(reply.head | {"choices": choices, "usage": reply.usage()})


async def _drop_on_hang_up(request: Request, tickets: list[Ticket]) -> None:
    """The end of the reply counts as one too."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    for ticket in tickets:
        ticket.dropped = True


async def _updates(reply: Reply, queue: asyncio.Queue[Update]) -> AsyncIterator[Update]:
    left = len(reply.generations)
    while left:
        index, _, last = update = await queue.get()
        if error := reply.generations[index].error:
            raise Refusal(500, str(error))
        left -= last
        yield update


async def _events(reply: Reply, queue: asyncio.Queue[Update]) -> AsyncIterator[str]:
    def event(value: Any) -> str:
        return f"data: {json.dumps(value)}\n\n"

    try:
        async for index, pieces, last in _updates(reply, queue):
            if pieces:
                yield event(reply.head | {"choices": [reply.choice(index, pieces, False)]})
            if last:
                yield event(reply.head | {"choices": [reply.choice(index, [], True)]})
    except Refusal as refusal:
        yield event(refusal.body())
        return
    if reply.asked.stream_options.include_usage:
        yield event(reply.head | {"choices": [], "usage": reply.usage()})
    yield "data: [DONE]\n\n"


async def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case Refusal():
            refusal = error
        case HTTPException():
            refusal = Refusal(error.status_code, f"{error.detail}.")
        case TensorbitError() | ClientDisconnect():
            refusal = Refusal(400, str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None)
        case _:
            refusal = Refusal(500, f"The server failed with {type(error).__name__}.")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.body(), refusal.status, headers)


def make_app(model: Runner, name: str, limits: Limits, key: str | None) -> FastAPI:
    service, app = Service(model, name, limits, key), FastAPI(openapi_url=None)
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(service.authorize)])
    guarded.get("/models")(service.models)
    guarded.get("/models/{name:path}")(service.one_model)
    guarded.post("/chat/completions")(service.chat)
    guarded.post("/completions")(service.complete)
    guarded.post("/embeddings")(service.embeddings)
    app.include_router(guarded)
    app.get("/health")(service.health)
    for kind in (Refusal, HTTPException, TensorbitError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app
