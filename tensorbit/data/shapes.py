"""What a record means: a text, a chat, a pair of texts, or token ids. One that could mean two things is refused."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tensorbit.errors import TensorbitError, as_text

# A shape is the columns that hold a record's text. These two win over any other columns, in this order.
TEXT = ("text",)
MESSAGES = ("messages",)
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
    ("query", "positive"),
    ("anchor", "positive"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("sentence",),
    ("tokens",),
    ("input_ids",),
]
LABELS = "label", "labels", "ner_tags", "tags"
COMPANIONS = "system", "input", "context", "tools", *LABELS  # read beside the text
NEVER_TEXT = "id", "idx", "index", "label", "score"  # what is left of a record that has lost its text
WRAPPERS = "data", "rows", "records", "items", "examples", "documents", "train"  # keys of a list of records
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Document:
    """One record of a user's text. It has `texts`, `messages` or `tokens`."""

    texts: tuple[str, ...] = ()  # one, or a request and its answer
    messages: Sequence[dict[str, Any]] = ()
    tokens: Sequence[int] = ()
    words: Sequence[str] = ()  # of its text, if each has a label
    system: str = ""
    tools: object = None
    label: object = None
    columns: tuple[str, ...] = ()  # those that it was read from


def read_documents(value: object, column: str, where: object) -> Iterator[Document]:
    """Yield the documents in any JSON value or table row. `column` is the user's text_column, and `where` the file."""
    if value is None or value in ([], {}):
        return
    if not isinstance(value, dict):
        yield from _from_value(value, column, where)
    elif (records := _unwrap(value, column)) is not None:
        yield from _from_value(records, column, where)
    else:
        yield from _from_record(value, column, where)


def needed_columns(names: Sequence[str], column: str) -> list[str]:
    """Pick the columns that reading will use. There are none if no shape fits."""
    with_text = {name for shape in _fitting_shapes(tuple(names), column) for name in shape}
    if not with_text:
        return []
    return [name for name in names if name in with_text or _normalized(name) in COMPANIONS]


def _normalized(name: str) -> str:
    return name.strip().lower()


@lru_cache(64)
def _fitting_shapes(names: tuple[str, ...], column: str) -> list[tuple[str, ...]]:
    """List each way to read records that have these columns, as the records spell them."""
    spelling = {_normalized(name): name for name in reversed(names)}  # the first of two that are alike wins
    by_priority: list[list[tuple[str, ...]]] = [[TEXT], [MESSAGES], SHAPES]
    if column:
        as_one_name = (_normalized(column),)
        as_pair = tuple(_normalized(name) for name in column.split(",", 1))
        by_priority = [[as_one_name], [as_pair]]
    for shapes in by_priority:
        if fitting := [shape for shape in shapes if set(shape) <= spelling.keys()]:
            return [tuple(spelling[name] for name in shape) for shape in fitting]
    return []


def _text_columns(names: Iterable[str], column: str, where: object) -> tuple[str, ...]:
    """Choose the one or two columns that hold a record's text."""
    names = tuple(name for name in names if name.strip())
    shapes = _fitting_shapes(names, column)
    if len(shapes) == 1:
        return shapes[0]
    if shapes:
        ways = " or ".join(repr(",".join(shape)) for shape in shapes)
        raise TensorbitError(f"The text of {where} could be in {ways}. Name one with text_column.")
    if len(names) == 1 and not column and _normalized(names[0]) not in NEVER_TEXT:
        return names
    present = ", ".join(map(repr, names))[:200]
    raise TensorbitError(f"{where} has no column {column or 'text'!r}, only {present}. Name one with text_column.")


def _unwrap(wrapper: dict[str, object], column: str) -> list[object] | None:
    """Give the records of an object such as {"data": [records]}, or None if the object is itself a record."""
    lists = {key: value for key, value in wrapper.items() if isinstance(value, list)}
    if len(lists) != 1 or _fitting_shapes(tuple(wrapper), column):
        return None
    key, records = lists.popitem()
    if not all(isinstance(record, dict) for record in records):
        return None
    if column or key in WRAPPERS or _is_chat(records):
        return records
    # Beside a string, the list may be a mere detail of a record, such as its hashtags.
    has_string = any(isinstance(value, str) for value in wrapper.values())
    return None if has_string else records


def _from_record(record: dict[str, Any], column: str, where: object) -> Iterator[Document]:
    names = _text_columns(record, column, where)
    values = [record[name] for name in names]
    spelling = {_normalized(name): name for name in record}
    present = {key: record[spelling[key]] for key in COMPANIONS if key in spelling}
    companions = {key: value for key, value in present.items() if value not in (None, "", [])}
    label = next((companions[key] for key in LABELS if key in companions), None)

    if all(map(_is_chat, values)):
        messages = [_message(turn, where) for chat in values for turn in chat]
        if "system" in companions and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(companions["system"], where)})
        yield Document(messages=messages, tools=_parse_if_json(companions.get("tools")), columns=names)
    elif len(names) == 2:
        details = [spelling[key] for key in ("input", "context") if key in companions and spelling[key] not in names]
        request = "\n\n".join(_text(record[name], where) for name in (names[0], *details))
        system = _text(companions.get("system"), where)
        answer = _text(values[1], where)
        if request.strip() or answer.strip():
            yield Document((request, answer), system=system, label=label, columns=(*names, *details))
    else:
        yield from _from_cell(names[0], values[0], label, column, where)


def _from_cell(name: str, value: object, label: object, column: str, where: object) -> Iterator[Document]:
    """Read a record whose text is in the one column `name`."""
    if name.lower() == "tokens" and isinstance(value, list) and all(type(word) is str for word in value):
        yield Document((" ".join(value),), words=value, label=label, columns=(name,))
        return
    if name.lower() == "input_ids":
        value = _parse_if_json(value)
    if isinstance(value, dict) and all(key.isdigit() for key in value):  # a whole column, as pandas writes it
        value = list(value.values())
        label = None
    for document in _from_value(value, column, where):
        yield replace(document, label=label, columns=document.columns or (name,))


def _from_value(value: object, column: str, where: object) -> Iterator[Document]:
    if not isinstance(value, list):
        text = _text(value, where)
        if text.strip():
            yield Document((text,))
    elif _is_chat(value):
        yield Document(messages=[_message(turn, where) for turn in value])
    elif value and all(type(token) is int for token in value):
        yield Document(tokens=value)
    else:
        for item in value:
            yield from read_documents(item, column, where)


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(value: object) -> bool:
    """Whether it is a message as OpenAI or ShareGPT writes one."""
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _message(turn: dict[str, Any], where: object) -> dict[str, Any]:
    """Bring a turn into the form that chat templates take."""
    turn = {key: value for key, value in turn.items() if value is not None}  # Parquet gives every turn every key
    role = _normalized(str(turn.pop("from", turn.get("role", ""))))
    content = turn.pop("value", turn.get("content"))
    if not role:
        raise TensorbitError(f"{where} holds a message with no role: {str(content)[:60]!r}. Mend that record.")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(_text(part, where) for part in parts)
    for call in turn.get("tool_calls") or ():
        with suppress(LookupError, TypeError):  # an API's log holds a call's arguments as a string
            call["function"]["arguments"] = _parse_if_json(call["function"]["arguments"])
    return turn | {"role": ROLES.get(role, role), "content": _text(content, where)}


def _parse_if_json(value: object) -> object:
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _text(value: object, where: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        raise TensorbitError(f"{where} holds {str(value)[:60]}, which is neither text nor messages. Set text_column.")
    text = as_text(value, f"A cell of {where}") if isinstance(value, bytes) else str(value)
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise TensorbitError(f"{where} holds half a character, {surrogate[0]!a}, in {text[:60]!a}. Mend that record.")
    return text
