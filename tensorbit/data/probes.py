"""Questions with checkable answers, and plain instructions. Those in probes.tsv are model-labelled."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorbit.data.decoding import open_text
from tensorbit.errors import TensorbitError, first_line
from tensorbit.storage import local_path

SHIPPED = "shipped"
NONE = "none"
MAX_CHARACTERS = 4_000_000
MAX_PROBES = 10_000
PROMPT_KEYS = "prompt", "question", "instruction"
ANSWER_KEYS = "answers", "answer"
QUOTED_CELL = re.compile(r'(^|\t)"[^\t]*"(\t|$)', re.MULTILINE)


class Probe(NamedTuple):
    prompt: str
    answers: list[str]  # any one is right; an instruction has none


def words(text: str) -> str:
    """Give text as it is compared: without case, punctuation or spacing. A number stays whole."""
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
    probes = [_probe(record, f"{path}, probe {number}") for number, record in enumerate(_records(text, path), 1)]
    if not 0 < len(probes) <= MAX_PROBES:
        raise TensorbitError(f"{path} holds {len(probes)} probes. Give from 1 to {MAX_PROBES:,}.")
    return probes


def _records(text: str, path: Path) -> Iterator[object]:
    """Parse a JSON list, JSON Lines or a table, whichever the text is."""
    lines = [line for line in text.split("\n") if line.strip()]
    try:
        if text.lstrip().startswith("["):
            yield from json.loads(text)
        elif text.lstrip().startswith("{"):
            yield from map(json.loads, lines)
        elif lines:
            yield from _table_rows(text, lines)
    except (ValueError, RecursionError, csv.Error) as error:
        raise TensorbitError(f"{path} is not valid JSON, CSV or TSV ({first_line(error)}). Mend it.") from error


def _table_rows(text: str, lines: list[str]) -> Iterator[object]:
    delimiter = max("\t,;", key=lines[0].count)
    if delimiter == "\t" and not QUOTED_CELL.search(text):  # then a stray quote is text
        text = "\n".join("\t".join(map(_quoted, line.split("\t"))) for line in lines)
    rows = csv.DictReader(io.StringIO(text.strip()), delimiter=delimiter, skipinitialspace=True, strict=True)
    return (row for row in rows if any(row.values()))


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _probe(record: object, where: str) -> Probe:
    if not isinstance(record, dict):
        raise TensorbitError(f"{where} is no record. Give each probe a `prompt`, and `answers` if it has any.")
    if any(record.get(None, ())):  # where csv.DictReader puts the cells beyond the header
        raise TensorbitError(f"{where} has more cells than the header. Put text that holds the delimiter in quotes.")
    cells = {key.strip().lower(): value for key, value in record.items() if key is not None}
    prompt = next((cells[key] for key in PROMPT_KEYS if key in cells), None)
    if not isinstance(prompt, str) or not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise TensorbitError(f"{where} has no valid `prompt`. A table needs the header `prompt` and `answers`.")
    for key in ANSWER_KEYS:
        if key in cells:
            return Probe(prompt.strip(), _answers(cells[key], where))
    if unknown_keys := cells.keys() - {*PROMPT_KEYS, "id", ""}:
        names = ", ".join(map(repr, sorted(unknown_keys)))[:99]
        raise TensorbitError(f"{where} has {names} but no `answers`. Rename or add that key.")
    return Probe(prompt.strip(), [])


def _answers(cell: object, where: str) -> list[str]:
    """Read a list of answers, or one text with `|` between them."""
    if cell is None:
        return []
    answers = cell if isinstance(cell, list) else str(cell).split("|")
    if isinstance(cell, dict) or any(isinstance(answer, dict | list) for answer in answers):
        raise TensorbitError(f"{where} has answers that are not text. Give a list of strings.")
    return [str(answer).strip() for answer in answers if str(answer).strip()]
