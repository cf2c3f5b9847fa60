"""Stream the text of a file of any supported format. Documents are joined by a blank line."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from tensorbit.data.decoding import open_bytes, open_text
from tensorbit.errors import TensorbitError, as_text, first_line

PIECE = 1 << 20  # characters read at once
NEVER_TEXT = ("id", "idx", "index", "label", "score")  # what is left of a record that has lost its text
Chat = Callable[[list[dict[str, Any]]], str]


def read_text(path: Path, column: str, chat: Chat) -> Iterator[str]:
    """The whole text, in pieces."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson"):
        values = _json_values(path, column)
    elif suffix in (".csv", ".tsv"):
        values = _table_values(path, column, "\t" if suffix == ".tsv" else ",")
    elif suffix == ".parquet":
        values = _parquet_values(path, column)
    else:
        yield from _plain(path)
        return
    separator = ""
    for value in values:
        if (document := _document(value, path, chat)).strip():
            yield separator + document.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
            separator = "\n\n"


def _plain(path: Path) -> Iterator[str]:
    """Line ends at the start and the end of the file are dropped."""
    with open_text(path) as file:
        held = None
        while piece := file.read(PIECE):
            piece = piece.lstrip("\n") if held is None else held + piece
            if body := piece.rstrip("\n"):
                yield body
            if piece:
                held = piece[len(body) :][:PIECE]


def _document(value: Any, path: Path, chat: Chat) -> str:
    if value is None or value == []:
        return ""
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return chat(value)
    if isinstance(value, list | dict):
        raise TensorbitError(f"{path} holds {str(value)[:60]}, which is neither text nor messages. Set text_column.")
    if broken := re.search("[\ud800-\udfff]", text := str(value)):
        raise TensorbitError(f"{path} holds half a character, {broken[0]!a}, in {text[:60]!a}. Mend that record.")
    return text


def _find_column(names: Iterable[str], wanted: str) -> str | None:
    by_lower = {name.strip().lower(): name for name in reversed(list(names))}
    return next(
        (by_lower[key] for key in ([wanted.strip().lower()] if wanted else ["text", "messages"]) if key in by_lower),
        None,
    )


def _column(names: Iterable[str], wanted: str, path: Path) -> str:
    named = [name for name in names if name.strip()]
    alone = len(named) == 1 and not wanted and named[0].strip().lower() not in NEVER_TEXT
    found = _find_column(named, wanted) or (named[0] if alone else None)
    if found is None:
        raise TensorbitError(
            f"{path} has no column {wanted or 'text'!r}, only {str(named)[1:-1][:200]}. Name one with text_column."
        )
    return found


def _json_values(path: Path, column: str) -> Iterator[Any]:
    with open_text(path) as file:
        for item in _json_items(file, path):
            yield from _unwrap(item, column, path)


def _unwrap(item: Any, column: str, path: Path) -> Iterator[Any]:
    """A record's text. Also takes {"data": [records]} and pandas' {"text": {"0": ...}}."""
    if not isinstance(item, dict):
        yield item
        return
    if not item:
        return
    lists = [value for value in item.values() if isinstance(value, list)]
    wraps = len(lists) == 1 and _find_column(item, column) is None and all(isinstance(x, dict) for x in lists[0])
    value = lists[0] if wraps else item[_column(item, column, path)]
    if isinstance(value, dict) and all(key.isdigit() for key in value):
        value = list(value.values())
    if isinstance(value, list) and not all(isinstance(turn, dict) and "role" in turn for turn in value):
        for inner in value:
            yield from _unwrap(inner, column, path)
    else:
        yield value


def _json_items(file: IO[str], path: Path) -> Iterator[Any]:
    """The values of JSON Lines, or the items of one large array, holding one at a time."""
    start = file.read(PIECE).lstrip()
    file.seek(0)
    by_line = start[:1] == '"' or bool(re.match(r"\{.*\}[ \t,]*(\n|$)", start))
    items = ijson.sendable_list()
    parser = ijson.items_coro(items, "item" if start[:1] == "[" else "", multiple_values=True, use_float=True)
    line = 1
    try:
        while start and (piece := file.readline(-1 if by_line else PIECE)):
            if not by_line:
                parser.send(piece.encode())
            elif record := piece.strip(" \t\n,\ufeff"):  # Python's parser also takes NaN, and tabs in a string
                items.append(json.loads(record, strict=False))
            yield from items
            items.clear()
            line += piece.endswith("\n")
        if start and not by_line:
            parser.close()
            yield from items
    except (ijson.JSONError, json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", first_line(error))
        raise TensorbitError(f"{path}, line {line}: not valid JSON ({cause}). Mend that line.") from error


def _table_values(path: Path, column: str, default: str) -> Iterator[str]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        head = list(itertools.islice(file, 20))
        if not any(line.strip() for line in head):
            return
        delimiter, skip, header = _find_header(head, column, default)
        index = header.index(_column(header, column, path))
        # Tab-separated files are often written without quoting, so there a stray quote is text.
        lines, spaced = itertools.chain(head[skip + 1 :], file), f"{delimiter} " in head[skip]
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=delimiter != "\t")
        try:
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"more cells than the header's {len(header)}")
                if row != header and index < len(row):
                    yield row[index]
        except csv.Error as error:
            raise TensorbitError(
                f"{path}, line {skip + 1 + rows.line_num}: {error}. Put text that holds {delimiter!r} in quotes."
            ) from error


def _find_header(head: list[str], column: str, default: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the first line that names the column, else of the first with text."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE)
    options = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(head)
        if line.strip(',;\t|\n "') and not (stated and number == 0)
        for delimiter in (stated[1] if stated else default + ",;\t|")
    ] or [(default, 0, [""])]
    named = [option for option in options if _find_column(option[2], column)] or options
    return max((option for option in named if option[1] == named[0][1]), key=lambda option: len(option[2]))


def _parquet_values(path: Path, column: str) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=PIECE, pre_buffer=False)
            name = _column([key for key in table.schema_arrow.names if not key.startswith("__index")], column, path)
            for batch in table.iter_batches(256, columns=[name]):
                for value in batch.column(0).to_pylist():
                    yield as_text(value, f"The column {name} of {path}") if isinstance(value, bytes) else value
        except (pyarrow.ArrowException, OSError) as error:
            raise TensorbitError(f"{path} is not valid Parquet ({first_line(error)}). Copy it again.") from error
