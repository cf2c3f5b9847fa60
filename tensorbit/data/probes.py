"""Questions with checkable answers, and plain instructions. Those in probes.tsv are model-labelled."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tensorbit.data.decoding import open_text
from tensorbit.errors import TensorbitError, first_line
from tensorbit.storage import local_path

SHIPPED, NONE = "shipped", "none"
MOST_CHARACTERS, MOST_PROBES = 4_000_000, 10_000
PROMPT_KEYS, ANSWER_KEYS = ("prompt", "question", "instruction"), ("answers", "answer")


class Probe(NamedTuple):
    prompt: str
    answers: list[str]  # any one is right; an instruction has none


def words(text: str) -> str:
    """Text as it is compared: without case, punctuation or spacing. A number stays whole."""
    return " ".join(re.findall(r"\d+(?:[.,]\d+)+|\w+", unicodedata.normalize("NFKC", text).casefold()))


def is_shipped(prompt: str) -> bool:
    return words(prompt) in _shipped_words()


@cache
def _shipped_words() -> set[str]:
    return {words(probe.prompt) for probe in load_probes(SHIPPED)}


def load_probes(name: str) -> list[Probe]:
    """`name` is a file, `shipped` or `none`."""
    if name.lower() == NONE:
        return []
    path = Path(__file__).with_name("probes.tsv") if name.lower() == SHIPPED else local_path(name)
    if not path.is_file():
        raise TensorbitError(f"probes: there is no file {path}. Give a file, `{SHIPPED}` or `{NONE}`.")
    with open_text(path) as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise TensorbitError(f"{path} has over {MOST_CHARACTERS:,} characters. Give fewer probes.")
    probes = [_probe(record, f"{path}, probe {number}") for number, record in enumerate(_records(text, path), 1)]
    if not 0 < len(probes) <= MOST_PROBES:
        raise TensorbitError(f"{path} holds {len(probes)} probes. Give from 1 to {MOST_PROBES:,}.")
    return probes


def _records(text: str, path: Path) -> Iterator[Any]:
    lines = [line for line in text.split("\n") if line.strip()]
    try:
        if text.lstrip().startswith("["):
            yield from json.loads(text)
        elif text.lstrip().startswith("{"):
            yield from map(json.loads, lines)
        elif lines:
            delimiter = max("\t,;", key=lines[0].count)
            if delimiter == "\t" and not re.search(r'(^|\t)"[^\t]*"(\t|$)', text, re.MULTILINE):
                text = "\n".join("\t".join(map(_quoted, line.split("\t"))) for line in lines)  # a stray quote is text
            rows = csv.DictReader(io.StringIO(text.strip()), delimiter=delimiter, skipinitialspace=True, strict=True)
            yield from (row for row in rows if any(row.values()))
    except (ValueError, RecursionError, csv.Error) as error:
        raise TensorbitError(f"{path} is not valid JSON, CSV or TSV ({first_line(error)}). Mend it.") from error


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""'))


def _probe(record: Any, where: str) -> Probe:
    if not isinstance(record, dict):
        raise TensorbitError(f"{where} is no record. Give each probe a `prompt`, and `answers` if it has any.")
    if any(record.get(None, ())):
        raise TensorbitError(f"{where} has more cells than the header. Put text that holds the delimiter in quotes.")
    cells = {key.strip().lower(): value for key, value in record.items() if key is not None}
    prompt, answers = (next((cells[key] for key in keys if key in cells), None) for keys in (PROMPT_KEYS, ANSWER_KEYS))
    if not isinstance(prompt, str) or not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise TensorbitError(f"{where} has no valid `prompt`. A table needs the header `prompt` and `answers`.")
    if answers is None and not cells.keys() & ANSWER_KEYS and (others := cells.keys() - {*PROMPT_KEYS, "id", ""}):
        raise TensorbitError(f"{where} has {str(sorted(others))[1:-1][:99]} but no `answers`. Rename or add that key.")
    listed = answers if isinstance(answers, list) else str("" if answers is None else answers).split("|")
    if isinstance(answers, dict) or any(isinstance(answer, dict | list) for answer in listed):
        raise TensorbitError(f"{where} has answers that are not text. Give a list of strings.")
    return Probe(prompt.strip(), [str(answer).strip() for answer in listed if str(answer).strip()])
