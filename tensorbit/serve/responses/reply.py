"""Write a chat's answer as a response, whose thought, text and calls are each an item."""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorbit.serve.limits import APIError
from tensorbit.serve.replies import ChatReply, Update, server_sent_event
from tensorbit.serve.responses.request import ResponsesRequest
from tensorbit.serve.shapes import FunctionCall

Json = dict[str, Any]
ECHOED = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}


class TextKind(NamedTuple):
    """An item that holds one text."""

    id_prefix: str
    item: Json
    part: Json


THOUGHT = TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
ANSWER = TextKind("msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []})


class ResponsesReply:
    """It builds the response by its events, also where they are not streamed."""

    def __init__(self, request: ResponsesRequest, chat: ChatReply) -> None:
        self.request = request
        self.generations = chat.generations
        self._chat = chat
        self._id = _new_id("resp")
        self._items: list[Json] = []  # that are done
        self._open: tuple[TextKind, str] | None = None  # the item that is being written, and its id
        self._text = ""  # of that item
        self._status = "in_progress"
        self._numbers = itertools.count()

    def whole(self, updates: Sequence[Update]) -> Json:
        for update in updates:
            list(self.events(update))
        return self._response()

    def first_events(self) -> Iterator[str]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def events(self, update: Update) -> Iterator[str]:
        choice = self._chat.choice(*update)
        message = choice["delta"] if self.request.stream else choice["message"]
        yield from self._write(THOUGHT, message.get("reasoning_content", ""))
        yield from self._write(ANSWER, message["content"] or "")
        if not update.finished:
            return
        self._status = "incomplete" if choice["finish_reason"] == "length" else "completed"
        calls = message.get("tool_calls", [])
        if not (self._open or calls):  # an empty answer is an item too
            yield from self._open_item(ANSWER)
        yield from self._close_item(self._status)
        for call in calls:
            yield from self._call(call["id"], call["function"])

    def last_events(self) -> Iterator[str]:
        yield self._event(self._status, response=self._response())

    def error_event(self, error: APIError) -> str:
        self._status = "failed"
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response() | {"error": cause})

    def _write(self, kind: TextKind, text: str) -> Iterator[str]:
        if not text:
            return
        if self._open is None or self._open[0] is not kind:
            yield from self._close_item("completed")
            yield from self._open_item(kind)
        self._text += text
        yield self._part_event(f"{kind.part['type']}.delta", delta=text, logprobs=[])

    def _open_item(self, kind: TextKind) -> Iterator[str]:
        item_id = _new_id(kind.id_prefix)
        self._open = kind, item_id
        self._text = ""
        yield self._item_event("added", kind.item | {"id": item_id, "status": "in_progress", "content": []})
        yield self._part_event("content_part.added", part=kind.part | {"text": ""})

    def _close_item(self, status: str) -> Iterator[str]:
        if self._open is None:
            return
        kind, item_id = self._open
        part = kind.part | {"text": self._text}
        yield self._part_event(f"{part['type']}.done", text=self._text, logprobs=[])
        yield self._part_event("content_part.done", part=part)
        yield self._finish_item(kind.item | {"id": item_id, "status": status, "content": [part]})
        self._open = None

    def _call(self, call_id: str, function: FunctionCall) -> Iterator[str]:
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": call_id, **function}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", **place, delta=function["arguments"])
        yield self._event("function_call_arguments.done", **place, **function)
        yield self._finish_item(item | {"status": "completed"})

    def _finish_item(self, item: Json) -> str:
        event = self._item_event("done", item)
        self._items.append(item)
        return event

    def _item_event(self, change: str, item: Json) -> str:
        return self._event(f"output_item.{change}", output_index=len(self._items), item=item)

    def _part_event(self, name: str, /, **fields: object) -> str:
        assert self._open
        return self._event(name, item_id=self._open[1], output_index=len(self._items), content_index=0, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        kind = f"response.{name}"
        return f"event: {kind}\n" + server_sent_event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _response(self) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._chat.header["created"],
            "model": self._chat.header["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._items,
            "usage": None if self._status == "in_progress" else self._usage(),
            "store": False,
            **self.request.model_dump(include=ECHOED),
        }

    def _usage(self) -> Json:
        """A thought's tokens are not counted apart."""
        counts = self.generations[0].statistics
        return {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts.prompt_tokens + counts.tokens,
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
