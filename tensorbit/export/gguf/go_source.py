"""Spell the pieces of a Go template: constant text, code, a choice between two texts, and today's date."""

import calendar
import json
import re
from collections.abc import Sequence
from itertools import groupby

from tensorbit.models.vocabulary import shared_prefix


class Code(str):
    """A piece that goes into the template as it is. Any other string is constant text."""


Pieces = list[str]
NUMBERS = {"%Y": (0, 4), "%y": (2, 4), "%m": (5, 7), "%d": (8, 10)}  # their places in Ollama's 2006-01-02
MONTHS = {"%B": ("$month", calendar.month_name), "%b": ("$shortMonth", calendar.month_abbr)}


def source(pieces: Sequence[str]) -> Code:
    runs = groupby(pieces, key=lambda piece: isinstance(piece, Code))
    return Code("".join("".join(run) if is_code else _constant("".join(run)) for is_code, run in runs))


def _constant(text: str) -> str:
    """As a string constant, so that neither Go nor the Modelfile acts on anything in it."""
    parts = [json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')]
    return '{{ "' + "\\u0022".join(parts) + '" }}' if text else ""


def choice(condition: str, then: Pieces, otherwise: Pieces) -> Pieces:
    """What the two share at their ends is written once."""
    then = _words(then)
    otherwise = _words(otherwise)
    if then == otherwise:
        return then
    before = shared_prefix([then, otherwise])
    after = shared_prefix([then[len(before) :][::-1], otherwise[len(before) :][::-1]])[::-1]
    first, second = (source(pieces[len(before) : len(pieces) - len(after)]) for pieces in (then, otherwise))
    branches = first + "{{ else }}" + second if second else first
    return [*before, Code("{{ if " + condition + " }}" + branches + "{{ end }}"), *after]


def _words(pieces: Pieces) -> Pieces:
    split = ([piece] if isinstance(piece, Code) else re.findall(r"\s+|\S+", piece) for piece in pieces)
    return [word for words in split for word in words]


def date(form: str) -> Code:
    """`form` is strftime's. Ollama knows neither the hour nor the weekday, so a form with those gives its own."""
    pieces: Pieces = []
    for part in re.split(r"(%.)", form):
        if part in NUMBERS:
            pieces.append(Code("{{{{ slice currentDate {} {} }}}}".format(*NUMBERS[part])))
        elif part in MONTHS:
            pieces.append(Code("{{ " + MONTHS[part][0] + " }}"))
        elif part.startswith("%"):
            return Code("{{ currentDate }}")
        else:
            pieces.append(part)
    return source(pieces)


def with_month_names(template: str) -> str:
    """Set the variables that `date` has used."""
    lines = []
    for variable, names in MONTHS.values():
        if "{{ " + variable + " }}" in template:
            lines.append("{{ " + variable + ' := "" }}')
            for month in range(1, 13):
                is_now = f'eq (slice currentDate 5 7) "{month:02}"'
                lines.append("{{ if " + is_now + " }}{{ " + f'{variable} = "{names[month]}"' + " }}{{ end }}")
    return "".join(lines) + template
