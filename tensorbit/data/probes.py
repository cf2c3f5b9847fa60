"""Questions with checkable answers, and plain instructions. Those in probes.tsv are model-labelled."""

import ast
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeGuard

from tensorbit.data.decoding import open_text
from tensorbit.data.readers import HEADER_LINES, Header, header_candidates
from tensorbit.errors import TensorbitError, first_line, warn
from tensorbit.schemas import Schema, checked_schema
from tensorbit.storage import local_path

SHIPPED = "shipped"
NONE = "none"
MAX_CHARACTERS = 4_000_000
MAX_PROBES = 10_000
PROMPT_KEYS = "prompt", "question", "instruction"
ANSWER_KEYS = "answers", "answer"
TURN_KEYS = "messages", "turns"
ROLES = "system", "user", "assistant"
KNOWN_KEYS = {*PROMPT_KEYS, *ANSWER_KEYS, *TURN_KEYS, "system", "schema", "id", ""}  # pandas gives its index no name
QUOTED_TEXT = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
LIST_CELL = re.compile(rf"\[\s*(?:{QUOTED_TEXT}[\s,]*)*\]")  # as JSON, Python or NumPy writes a list of strings
QUOTED_CELL = re.compile(r'(^|\t)"[^\t]*"(\t|$)', re.MULTILINE)


class Message(NamedTuple):
    role: str
    content: str


class Probe(NamedTuple):
    prompt: str
    answers: list[str]  # any one is right; an instruction has none
    schema: Schema | None = None  # which the answer must keep, as JSON
    before: tuple[Message, ...] = ()  # a system prompt, and earlier turns. The model answers any that has no answer.


def words(text: str) -> str:
    """Give a prompt as it is compared: without case, punctuation or spacing. A number stays whole."""
    return " ".join(re.findall(r"\d+(?:[.,]\d+)+|\w+", unicodedata.normalize("NFKC", text).casefold()))


def is_shipped(prompt: str) -> bool:
    return words(prompt) in _shipped_words()


@cache
def _shipped_words() -> set[str]:
    return {words(probe.prompt) for probe in load_probes(SHIPPED)}


def load_probes(name: str) -> list[Probe]:
    """Read the probes that `name` stands for: a file, `shipped` or `none`."""
    if name.lower() == NONE:
        return []
    path = Path(__file__).with_name("probes.tsv") if name.lower() == SHIPPED else local_path(name)
    if not path.is_file():
        raise TensorbitError(f"probes: there is no file {path}. Give a file, `{SHIPPED}` or `{NONE}`.")
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise TensorbitError(f"{path} has over {MAX_CHARACTERS:,} characters. Give fewer probes.")
    records = list(_records(text, path))
    probes = [_probe(record, f"{path}, probe {number}") for number, record in enumerate(records, 1)]
    if not 0 < len(probes) <= MAX_PROBES:
        raise TensorbitError(f"{path} holds {len(probes)} probes. Give from 1 to {MAX_PROBES:,}.")
    if unused := _unknown_keys(key for record in records if isinstance(record, dict) for key in record):
        _warn_once(
            f"{path} has {unused}, which no probe uses. "
            "Only `prompt`, `system`, `messages`, `answers` and `schema` are read."
        )
    return probes


@cache
def _warn_once(message: str) -> None:
    """A run reads its probes each time that it builds its graph."""
    warn(message)


def _unknown_keys(keys: Iterable[str | None]) -> str:
    """List them for a message. It is empty if there is none."""
    unknown = {key.strip().lower() for key in keys if key is not None} - KNOWN_KEYS
    return ", ".join(map(repr, sorted(unknown)))[:99]


def _records(text: str, path: Path) -> Iterator[object]:
    """Parse a JSON list, JSON Lines or a table, whichever the text is."""
    lines = [line for line in text.split("\n") if line.strip()]
    try:
        if text.lstrip().startswith("["):
            yield from json.loads(text)
        elif text.lstrip().startswith("{"):
            yield from map(json.loads, lines)
        elif lines:
            yield from _table_rows(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise TensorbitError(f"{path} is not valid JSON, CSV or TSV ({first_line(error)}). Mend it.") from error


def _table_rows(text: str) -> Iterator[object]:
    lines = text.lstrip("\n").split("\n")
    header = _find_header(lines[:HEADER_LINES])
    lines = lines[header.line :]
    table = "\n".join(lines)
    if header.delimiter == "\t" and not QUOTED_CELL.search(table):  # then a stray quote is text
        table = "\n".join("\t".join(map(_quoted, line.split("\t"))) for line in lines if line.strip())
    rows = csv.DictReader(io.StringIO(table.rstrip()), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    return (row for row in rows if any(row.values()))


def _find_header(lines: list[str]) -> Header:
    """Take the first line that names a prompt and answers, or else a prompt. Any lines above it are a title."""

    def rank(header: Header) -> tuple[bool, bool, int, int]:
        names = {cell.strip().lower() for cell in header.cells}
        has_prompt = not names.isdisjoint(PROMPT_KEYS + TURN_KEYS)
        has_both = has_prompt and not names.isdisjoint(ANSWER_KEYS)
        return has_both, has_prompt, -header.line, len(header.cells)

    return max(header_candidates(lines, "\t"), key=rank, default=Header("\t", 0, []))


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _probe(record: object, where: str) -> Probe:
    if not isinstance(record, dict):
        raise TensorbitError(f"{where} is no record. Give each probe a `prompt`, and `answers` if it has any.")
    if any(record.get(None, ())):  # where csv.DictReader puts the cells beyond the header
        raise TensorbitError(f"{where} has more cells than the header. Put text that holds the delimiter in quotes.")
    cells = {key.strip().lower(): value for key, value in record.items() if key is not None}
    *before, (_, prompt) = _conversation(cells, where)
    schema = _schema(cells.get("schema"), where)
    for key in ANSWER_KEYS:
        if key in cells:
            return Probe(prompt, _answers(cells[key], where), schema, tuple(before))
    if schema is None and (names := _unknown_keys(cells)):
        raise TensorbitError(f"{where} has {names} but no `answers`. Rename or add that key.")
    return Probe(prompt, [], schema, tuple(before))


def _conversation(cells: dict[str, object], where: str) -> list[Message]:
    """Its `system` prompt, its `messages` and its `prompt`, of which the last that is there must be the user's."""
    turns = next((cells[key] for key in TURN_KEYS if cells.get(key)), [])
    prompt = next((cells[key] for key in PROMPT_KEYS if cells.get(key)), None)
    if isinstance(turns, str):
        turns = _from_json(turns, f"The list of messages of {where}") or []
    if isinstance(prompt, list) and not turns:
        turns, prompt = prompt, None
    if not isinstance(turns, list):
        raise TensorbitError(f"The messages of {where} are no list. Give one, of each turn's `role` and `content`.")
    messages = [_message(turn, where) for turn in turns]
    if str(cells.get("system") or "").strip():
        messages.insert(0, _message({"role": "system", "content": cells["system"]}, where))
    if prompt or not turns:
        if not _is_text(prompt):
            raise TensorbitError(f"{where} has no valid `prompt`. A table needs the header `prompt` and `answers`.")
        messages.append(Message("user", prompt.strip()))
    if messages[-1].role != "user":
        raise TensorbitError(f"{where} does not end with the user's turn. Put what is expected in `answers`.")
    if any(message.role == "system" for message in messages[1:]):
        raise TensorbitError(f"{where} has a system prompt after its first message. Give one, at the start.")
    return messages


def _message(turn: object, where: str) -> Message:
    """A plain text is the user's."""
    match {"role": "user", "content": turn} if isinstance(turn, str) else turn:
        case {"role": role, "content": content} if role in ROLES and _is_text(content):
            return Message(role, content.strip())
    raise TensorbitError(f"{where} has a message without text as `content`, or whose `role` is not one of {ROLES}.")


def _is_text(cell: object) -> TypeGuard[str]:
    return isinstance(cell, str) and bool(cell.strip()) and not re.search("[\ud800-\udfff]", cell)


def _from_json(cell: str, name: str) -> object:
    """As a table holds a list or an object."""
    try:
        return json.loads(cell.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise TensorbitError(f"{name} is not valid JSON: {first_line(error)}.") from error


def _schema(cell: object, where: str) -> Schema | None:
    name = f"The schema of {where}"
    if isinstance(cell, str):
        cell = _from_json(cell, name)
    return None if cell is None else checked_schema(cell, name)


def _answers(cell: object, where: str) -> list[str]:
    """Read a list of answers, or one text with `|` between them."""
    if cell is None:
        return []
    if isinstance(cell, str) and LIST_CELL.fullmatch(cell.strip()):
        cell = [_unquoted(text) for text in re.findall(QUOTED_TEXT, cell)]
    answers = cell if isinstance(cell, list) else str(cell).split("|")
    if isinstance(cell, dict) or any(isinstance(answer, dict | list) for answer in answers):
        raise TensorbitError(f"{where} has answers that are not text. Give a list of strings.")
    return [str(answer).strip() for answer in answers if str(answer).strip()]


def _unquoted(text: str) -> str:
    """Read a string as JSON or Python writes it."""
    try:
        return json.loads(text) if text.startswith('"') else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text[1:-1]
