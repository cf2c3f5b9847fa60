"""What a record means: a text, a chat, a pair of texts, or token ids. One that could mean two things is refused."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tensorbit.errors import TensorbitError, as_text

TEXT, MESSAGES = ("text",), ("messages",)  # which win over any other columns
SHAPES: list[tuple[str, ...]] = [
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("query", "passage"),
    ("query", "document"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("sentence",),
    ("tokens",),
    ("input_ids",),
]
LABELS = "label", "labels", "ner_tags", "tags"
COMPANIONS = "system", "input", "context", "tools", *LABELS
NEVER_TEXT = "id", "idx", "index", "label", "score"  # what is left of a record that has lost its text
WRAPPERS = "data", "rows", "records", "items", "examples", "documents", "train"
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Document:
    """It has `texts`, `messages` or `tokens`."""

    texts: tuple[str, ...] = ()  # one, or a request and its answer
    messages: Sequence[dict[str, Any]] = ()
    tokens: Sequence[int] = ()
    words: Sequence[str] = ()  # of its text, if each has a label
    system: str = ""
    tools: Any = None
    label: Any = None
    columns: tuple[str, ...] = ()


@lru_cache(64)
def text_columns(names: tuple[str, ...], column: str) -> list[tuple[str, ...]]:
    """Each way to read records that have these columns."""
    by_lower = {name.strip().lower(): name for name in reversed(names)}
    asked = [(column.strip().lower(),), tuple(word.strip().lower() for word in column.split(",", 1))]
    tiers: list[list[tuple[str, ...]]] = [[x] for x in asked] if column else [[TEXT], [MESSAGES], SHAPES]
    for shapes in tiers:
        if found := [tuple(map(by_lower.__getitem__, shape)) for shape in shapes if set(shape) <= by_lower.keys()]:
            return found
    return []


def needed(names: Sequence[str], column: str) -> list[str]:
    used = {name for shape in text_columns(tuple(names), column) for name in shape}
    return [name for name in names if used and (name in used or name.strip().lower() in COMPANIONS)]


def _chosen(record: dict[str, Any], column: str, where: object) -> tuple[str, ...]:
    named = tuple(name for name in record if name.strip())
    found = text_columns(named, column)
    if len(found) == 1:
        return found[0]
    if found:
        ways = " or ".join(repr(",".join(shape)) for shape in found)
        raise TensorbitError(f"The text of {where} could be in {ways}. Name one with text_column.")
    if len(named) == 1 and not column and named[0].strip().lower() not in NEVER_TEXT:
        return named
    raise TensorbitError(
        f"{where} has no column {column or 'text'!r}, only {str(list(named))[1:-1][:200]}. Name one with text_column."
    )


def _wrapped(item: dict[str, Any], column: str) -> list[Any] | None:
    """The records that an object holds in its one list. Beside a string, that list may be a mere detail of a record."""
    lists = [key for key, value in item.items() if isinstance(value, list)]
    if len(lists) != 1 or text_columns(tuple(item), column) or not all(isinstance(x, dict) for x in item[lists[0]]):
        return None
    sure = column or lists[0] in WRAPPERS or _is_chat(item[lists[0]])
    return item[lists[0]] if sure or not any(isinstance(value, str) for value in item.values()) else None


def understand(item: Any, column: str, where: object) -> Iterator[Document]:
    """Also takes {"data": [records]} and pandas' {"text": {"0": ...}}."""
    if item is None or item in ([], {}):
        return
    if not isinstance(item, dict):
        yield from _of_value(item, column, where)
        return
    if (wrapped := _wrapped(item, column)) is not None:
        yield from _of_value(wrapped, column, where)
        return
    names, others = _chosen(item, column, where), {key.strip().lower(): key for key in item}
    used = [others[key] for key in COMPANIONS if key in others and item[others[key]] not in (None, "", [])]
    extra = {name.strip().lower(): item[name] for name in used}
    label = next((extra[key] for key in LABELS if key in extra), None)
    values = [item[name] for name in names]
    if len(names) == 2 and not all(map(_is_chat, values)):
        details = [key for key in ("input", "context") if key in extra and others[key] not in names]
        request = "\n\n".join(_text(value, where) for value in (values[0], *map(extra.get, details)))
        system, columns = _text(extra.get("system"), where), (*names, *map(others.__getitem__, details))
        if (request + (answer := _text(values[1], where))).strip():
            yield Document((request, answer), system=system, label=label, columns=columns)
    elif _is_chat(values[0]):
        turns = [_turn(turn, where) for value in values for turn in value]
        if "system" in extra and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": _text(extra["system"], where)})
        yield Document(messages=turns, tools=_parsed(extra.get("tools")), columns=names)
    elif names[0].lower() == "tokens" and isinstance(words := values[0], list) and all(type(x) is str for x in words):
        yield Document((" ".join(words),), words=words, label=label, columns=names)
    else:
        value = _parsed(values[0]) if names[0].lower() == "input_ids" else values[0]
        numbered = isinstance(value, dict) and all(key.isdigit() for key in value)
        for document in _of_value(list(value.values()) if numbered else value, column, where):
            yield replace(document, label=None if numbered else label, columns=document.columns or names)


def _of_value(value: Any, column: str, where: object) -> Iterator[Document]:
    if _is_chat(value):
        yield Document(messages=[_turn(turn, where) for turn in value])
    elif isinstance(value, list) and value and all(type(token) is int for token in value):
        yield Document(tokens=value)
    elif isinstance(value, list):
        for inner in value:
            yield from understand(inner, column, where)
    elif (text := _text(value, where)).strip():
        yield Document((text,))


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(x, dict) and ("role" in x or {"from", "value"} <= x.keys()) for x in turns)


def _turn(turn: dict[str, Any], where: object) -> dict[str, Any]:
    """Parquet gives every turn every key, and an API's log holds a call's arguments as a string."""
    turn = {key: value for key, value in turn.items() if value is not None}
    role, content = str(turn.pop("from", turn.get("role", ""))).strip().lower(), turn.pop("value", turn.get("content"))
    if not role:
        raise TensorbitError(f"{where} holds a message with no role: {str(content)[:60]!r}. Mend that record.")
    if isinstance(content, list):
        content = "".join(_text(x.get("text") if isinstance(x, dict) else x, where) for x in content)
    for call in turn.get("tool_calls") or ():
        with suppress(LookupError, TypeError):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
    return turn | {"role": ROLES.get(role, role), "content": _text(content, where)}


def _parsed(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _text(value: Any, where: object) -> str:
    if isinstance(value, list | dict):
        raise TensorbitError(f"{where} holds {str(value)[:60]}, which is neither text nor messages. Set text_column.")
    text = as_text(value, f"A cell of {where}") if isinstance(value, bytes) else "" if value is None else str(value)
    if broken := re.search("[\ud800-\udfff]", text):
        raise TensorbitError(f"{where} holds half a character, {broken[0]!a}, in {text[:60]!a}. Mend that record.")
    return text
