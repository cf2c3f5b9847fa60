"""Stream the records of a JSON, CSV, Parquet or Arrow file, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import ijson

from tensorbit.data.decoding import open_bytes, open_text
from tensorbit.errors import TensorbitError, first_line

PIECE = 1 << 20  # characters read at once
JSON, TABLES, COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
Wanted = Callable[[Sequence[str]], list[str]]  # of some columns, those that are needed; none if they hold no text


def suffix_of(name: str) -> str:
    return Path(re.sub(r"\.(gz|zstd?)$", "", name.lower())).suffix


def read_records(path: Path, wanted: Wanted) -> Iterator[Any]:
    if (suffix := suffix_of(path.name)) in JSON:
        with open_text(path) as file:
            yield from _json_items(file, path)
    elif suffix in TABLES:
        yield from _table_rows(path, wanted, "\t" if suffix == ".tsv" else ",")
    else:
        yield from _columnar_rows(path, wanted, suffix[1:].capitalize())


def _json_items(file: IO[str], path: Path) -> Iterator[Any]:
    """The values of JSON Lines, or the items of one large array, holding one at a time."""
    start = file.read(PIECE).lstrip()
    file.seek(0)
    by_line = start[:1] == '"' or bool(re.match(r"\{.*\}[ \t,]*(\n|$)", start))
    by_line |= bool(re.match(r"\[.*\][ \t]*\n\s*\S", start))  # a list on each line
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


def _table_rows(path: Path, wanted: Wanted, default: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        head = list(itertools.islice(file, 20))
        if not any(line.strip() for line in head):
            return
        delimiter, skip, header = _find_header(head, wanted, default)

        def reader(quoting: Any = csv.QUOTE_MINIMAL) -> Any:
            file.seek(0)
            spaced, lines = f"{delimiter} " in head[skip], itertools.islice(file, skip + 1, None)
            return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quoting)

        rows = reader(csv.QUOTE_NONE) if delimiter == "\t" and not _is_quoted(reader(), len(header)) else reader()
        try:
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"more cells than the header's {len(header)}")
                if row != header and any(map(str.strip, row)):
                    yield dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
        except csv.Error as error:
            raise TensorbitError(
                f"{path}, line {skip + 1 + rows.line_num}: {error}. Put text that holds {delimiter!r} in quotes."
            ) from error


def _is_quoted(rows: Iterator[list[str]], width: int) -> bool:
    """Tab-separated files are often written without quoting. Then a stray quote breaks a row, or swallows some."""
    try:
        lines = (line for row in rows for cell in row for line in cell.split("\n")[1:])
        return not any(line.count("\t") == width - 1 > 0 for line in lines)
    except csv.Error:
        return False


def _find_header(head: list[str], wanted: Wanted, default: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells. The header may follow a title, whose lines have fewer cells than it."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.IGNORECASE)
    options = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(head)
        if line.strip(',;\t|\n "') and not (stated and number == 0)
        for delimiter in (stated[1] if stated else default + ",;\t|")
    ] or [(default, 0, [""])]

    def heads(delimiter: str, number: int, cells: list[str]) -> bool:
        above = [sum(map(bool, other[2])) for other in options if other[0] == delimiter and other[1] < number]
        return bool(wanted(cells)) and all(count < sum(map(bool, cells)) for count in above)

    named = [option for option in options if heads(*option)] or options
    return max((option for option in named if option[1] == named[0][1]), key=lambda option: len(option[2]))


def _columnar_rows(path: Path, wanted: Wanted, kind: str) -> Iterator[dict[str, Any]]:
    import pyarrow
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        try:
            if kind == "Parquet":
                table = parquet.ParquetFile(file, buffer_size=PIECE, pre_buffer=False)
                names = [name for name in table.schema_arrow.names if not name.startswith("__index")]
                batches = table.iter_batches(256, columns=wanted(names) or names)
            else:
                batches = ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise TensorbitError(f"{path} is not valid {kind} ({first_line(error)}). Copy it again.") from error
