"""Stream the records of a JSON, CSV, Parquet or Arrow file, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import ijson

from tensorbit.data.decoding import open_bytes, open_text
from tensorbit.errors import TensorbitError, first_line

PIECE = 1 << 20  # characters read at once
JSON = ".json", ".jsonl", ".ndjson"
TABLES = ".csv", ".tsv"
COLUMNAR = ".parquet", ".arrow"
DELIMITERS = ",;\t|"
HEADER_LINES = 20  # a table's header must be among its first so many lines

PickColumns = Callable[[Sequence[str]], list[str]]  # of some columns, those that are needed; none if they hold no text


class Header(NamedTuple):
    """A line of a table, read as its header."""

    delimiter: str
    line: int  # from 0
    cells: list[str]

    @property
    def filled_cells(self) -> int:
        return sum(1 for cell in self.cells if cell)


def suffix_of(name: str) -> str:
    """Give the suffix of a file's format in lower case, as .csv for data.CSV.gz."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", name.lower())).suffix


def read_records(path: Path, pick_columns: PickColumns) -> Iterator[object]:
    """Yield a file's JSON values, or its rows as dicts."""
    suffix = suffix_of(path.name)
    if suffix in JSON:
        return _json_values(path)
    if suffix in TABLES:
        return _table_rows(path, pick_columns, default_delimiter="\t" if suffix == ".tsv" else ",")
    return _columnar_rows(path, pick_columns, kind="Parquet" if suffix == ".parquet" else "Arrow")


def _json_values(path: Path) -> Iterator[object]:
    with open_text(path) as file:
        start = file.read(PIECE).lstrip()
        file.seek(0)
        if _is_json_lines(start):
            yield from _json_lines(file, path)
        elif start:
            yield from _json_stream(file, path, is_array=start.startswith("["))


def _is_json_lines(start: str) -> bool:
    """Tell from a file's start, and not from its suffix, whether each line is a whole value."""
    object_on_first_line = re.match(r"\{.*\}[ \t,]*(\n|$)", start)
    list_on_first_line_then_more = re.match(r"\[.*\][ \t]*\n\s*\S", start)
    return start.startswith('"') or bool(object_on_first_line or list_on_first_line_then_more)


def _json_lines(file: IO[str], path: Path) -> Iterator[object]:
    for number, line in enumerate(file, 1):
        if text := line.strip(" \t\n,\ufeff"):
            try:
                yield json.loads(text, strict=False)  # unlike ijson, this takes NaN, and tabs in a string
            except (json.JSONDecodeError, RecursionError) as error:
                raise _invalid_json(path, number, error) from error


def _json_stream(file: IO[str], path: Path, is_array: bool) -> Iterator[object]:
    """Yield the items of one large array, or values that span lines, holding one at a time."""
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item" if is_array else "", multiple_values=True, use_float=True)
    line = 1
    try:
        while piece := file.readline(PIECE):
            parser.send(piece.encode())
            yield from parsed
            parsed.clear()
            line += piece.count("\n")
        parser.close()
        yield from parsed
    except (ijson.JSONError, RecursionError) as error:
        raise _invalid_json(path, line, error) from error


def _invalid_json(path: Path, line: int, error: Exception) -> TensorbitError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
    return TensorbitError(f"{path}, line {line}: not valid JSON ({cause}). Mend that line.")


def _table_rows(path: Path, pick_columns: PickColumns, default_delimiter: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        first_lines = list(itertools.islice(file, HEADER_LINES))
        if not any(line.strip() for line in first_lines):
            return
        header = _find_header(first_lines, pick_columns, default_delimiter)
        width = len(header.cells)

        def body() -> Iterator[str]:
            file.seek(0)
            return itertools.islice(file, header.line + 1, None)

        spaced = f"{header.delimiter} " in first_lines[header.line]
        reader = partial(csv.reader, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
        unquoted = header.delimiter == "\t" and not _is_quoted(reader(body()), width)
        rows = reader(body(), quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL)
        try:
            for row in rows:
                if any(cell.strip() for cell in row[width:]):
                    raise csv.Error(f"more cells than the header's {width}")
                if row != header.cells and any(cell.strip() for cell in row):
                    yield dict(itertools.zip_longest(header.cells, row[:width], fillvalue=""))
        except csv.Error as error:
            line = header.line + 1 + rows.line_num
            raise TensorbitError(
                f"{path}, line {line}: {error}. Put text that holds {header.delimiter!r} in quotes."
            ) from error


def _is_quoted(rows: Iterator[list[str]], width: int) -> bool:
    """Whether a tab-separated file uses quoting. Many do not, and then a stray quote breaks a row or swallows some."""
    try:
        for cell in itertools.chain.from_iterable(rows):
            later_lines = cell.split("\n")[1:]
            if width > 1 and any(line.count("\t") == width - 1 for line in later_lines):  # a swallowed row
                return False
    except csv.Error:
        return False
    return True


def _find_header(lines: list[str], pick_columns: PickColumns, default_delimiter: str) -> Header:
    """Take the first line that names a text column, or else the first line, split into as many cells as it can be."""
    candidates = header_candidates(lines, default_delimiter)
    if not candidates:
        return Header(default_delimiter, 0, [""])

    def follows_only_a_title(header: Header) -> bool:
        above = [other for other in candidates if other.delimiter == header.delimiter and other.line < header.line]
        return all(other.filled_cells < header.filled_cells for other in above)

    plausible = [header for header in candidates if pick_columns(header.cells) and follows_only_a_title(header)]
    plausible = plausible or candidates
    on_first_line = [header for header in plausible if header.line == plausible[0].line]
    return max(on_first_line, key=lambda header: len(header.cells))


def header_candidates(lines: list[str], default_delimiter: str) -> list[Header]:
    """Split each line that is not empty by each delimiter, or by the one that Excel's `sep=` line states."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    delimiters = stated[1] if stated else default_delimiter + DELIMITERS
    candidates = []
    for number, line in enumerate(lines):
        if (stated and number == 0) or not line.strip(DELIMITERS + '\n "'):
            continue
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(Header(delimiter, number, cells))
    return candidates


def _columnar_rows(path: Path, pick_columns: PickColumns, kind: str) -> Iterator[object]:
    import pyarrow
    from pyarrow import ipc, parquet

    with open_bytes(path) as file:
        try:
            if kind == "Parquet":
                table = parquet.ParquetFile(file, buffer_size=PIECE, pre_buffer=False)
                names = [name for name in table.schema_arrow.names if not name.startswith("__index")]
                batches = table.iter_batches(256, columns=pick_columns(names) or names)
            else:
                batches = ipc.open_stream(file)
            for batch in batches:
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise TensorbitError(f"{path} is not valid {kind} ({first_line(error)}). Copy it again.") from error
