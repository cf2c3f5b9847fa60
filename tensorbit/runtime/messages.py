"""A conversation, as callers give it and as a chat template takes it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorbit.errors import TensorbitError

Prompt = str | Sequence[Mapping[str, object]]


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """Check a caller's messages, and make each `content` one string. Other keys are left for the template."""
    if not (isinstance(messages, Sequence) and messages and all(_has_role(message) for message in messages)):
        raise TensorbitError(
            "Give one prompt at a time: a string, or a list of messages that each have a `role` and a `content`."
        )
    return [{**message, "content": _text(message.get("content"))} for message in messages]


def _has_role(message: object) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str)


def _text(content: object) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case [*parts]:
            return "".join(_text(part) for part in parts)
        case {"type": str(kind)} if kind != "text":
            raise TensorbitError(f"A content part of type {kind!r} is not supported. Give text.")
    raise TensorbitError("A message's `content` must be a string, or a list of parts of type `text`.")
