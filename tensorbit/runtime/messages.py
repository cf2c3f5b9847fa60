"""A conversation, as callers give it and as a chat template takes it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorbit.errors import TensorbitError

Prompt = str | Sequence[Mapping[str, Any]]


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """With each `content` as one string."""
    shaped = isinstance(messages, Sequence) and all(isinstance(item, Mapping) for item in messages)
    if not (shaped and messages and all(isinstance(item.get("role"), str) for item in messages)):
        raise TensorbitError(
            "Give one prompt at a time: a string, or a list of messages that each have a `role` and a `content`."
        )
    return [{**message, "content": _text(message.get("content"))} for message in messages]


def _text(content: Any) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case [*parts]:
            return "".join(map(_text, parts))
        case {"type": str(kind)} if kind != "text":
            raise TensorbitError(f"A content part of type {kind!r} is not supported. Give text.")
    raise TensorbitError("A message's `content` must be a string, or a list of parts of type `text`.")
