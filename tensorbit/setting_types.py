"""The kinds of value that a setting can have, each with every way in which users write it."""

import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, WrapValidator

from tensorbit.errors import suggest
from tensorbit.number_formats import BY_BITS, SOURCE_BITS
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.sizes import Size, parse_size

AUTO: Final = "auto"  # for the goal to choose
MOST_TOKENS = 1 << 30  # to distill on, since their windows are held in memory
WIDTHS = (SOURCE_BITS, *sorted(BY_BITS, reverse=True))
TOKEN_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "b": 1 << 30}


def letters_of(word: str) -> str:
    return re.sub(r"[\s_-]", "", word).lower()


def choice_of(choices: Collection[str]) -> Any:
    def match(value: Any) -> str:
        for choice in choices:
            if letters_of(str(value)) == letters_of(choice):
                return choice
        raise ValueError(f"is unknown. {suggest(str(value), choices)}")

    def any_spelling(choice: str) -> str:
        return "[ _-]?".join(f"[{letter}{letter.upper()}]" for letter in letters_of(choice))

    schema = {"type": "string", "pattern": "|".join(map(any_spelling, choices))}
    return Annotated[str, PlainValidator(match), WithJsonSchema({**schema, "examples": list(choices)})]


def _percent(value: Any) -> Any:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", str(value))
    return float(found[1]) / 100 if found else value


def number_type(below: float | None = None) -> Any:
    limit = "or more" if below is None else f"up to, but not including, {below:g}"
    hint = f"a number of 0 {limit}, with a point for decimals"
    return Annotated[float, Field(ge=0, lt=below, allow_inf_nan=False, description=hint), BeforeValidator(_percent)]


def whole_number(least: int, most: int = 1 << 31) -> Any:
    return Annotated[int, Field(ge=least, le=most, description=f"a whole number from {least} to {most}")]


def _bits(value: Any) -> int:
    found = re.fullmatch(r"\s*(?:int)?(\d+)(?:\.0)?(?:[ -]?bits?)?\s*", str(value), re.IGNORECASE)
    if not found or int(found[1]) not in WIDTHS:
        raise ValueError(f"is not allowed. Give {', '.join(map(str, WIDTHS[:-1]))} or {WIDTHS[-1]}.")
    return int(found[1])


def is_auto(value: Any) -> bool:
    return str(value).strip().lower() == AUTO


def _bits_or_auto(value: Any) -> int | str:
    try:
        return AUTO if is_auto(value) else _bits(value)
    except ValueError as error:
        raise ValueError(f"{error} With a goal, give auto.") from None


def _share_or_auto(value: Any, validate: Callable[[Any], float]) -> float | str:
    return AUTO if is_auto(value) else validate(value)


def _tokens(value: Any) -> int:
    plain = re.sub(r"(?<=\d)[_,](?=\d{3})|\s", "", str(value).lower())
    if found := re.fullmatch(r"(\d*\.?\d+(?:e\+?\d)?)([kmb]?)", plain):
        number, unit = found.groups()
        count = float(number) * TOKEN_UNITS[unit]
        if count <= MOST_TOKENS and (unit or count.is_integer()):
            return round(count)
    raise ValueError("is not allowed. Give a count of tokens from 0 to 1B, such as 262144, 256k or 10M.")


def _text(value: Any) -> str:
    if isinstance(value, dict | list | tuple | bool):
        raise ValueError("was not read as text. Put it in quotes.")
    return str(value)


def _name(value: Any) -> str:
    if not (name := _text(value).strip()):
        raise ValueError("is empty. Give a value, or leave the key out.")
    return name


def items_of(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) and not isinstance(value, Pattern) else [value]


Text = Annotated[str, PlainValidator(_text), WithJsonSchema({"type": ["string", "number"]})]
Name = Annotated[str, PlainValidator(_name), WithJsonSchema({"type": ["string", "number"], "minLength": 1})]
Names = Annotated[tuple[Name, ...], BeforeValidator(items_of), WithJsonSchema({"type": ["string", "array"]})]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_percent)]
Bits = Annotated[int, PlainValidator(_bits), WithJsonSchema({"type": ["integer", "string"]})]
BitsOrAuto = Annotated[
    int | Literal["auto"], PlainValidator(_bits_or_auto), WithJsonSchema({"type": ["integer", "string"]})
]
DenseShare = Annotated[
    number_type(below=1),
    WrapValidator(_share_or_auto),
    WithJsonSchema({"type": ["number", "string"], "minimum": 0, "exclusiveMaximum": 1}),
]
FileSize = Annotated[Size, PlainValidator(parse_size), WithJsonSchema({"type": ["string", "number"]})]
Tokens = Annotated[int, PlainValidator(_tokens), WithJsonSchema({"type": ["string", "number"]})]
Samples = Annotated[whole_number(1) | None, Field(description="a whole number of 1 or more")]
Sparsity = Annotated[Pattern | None, PlainValidator(parse_sparsity), WithJsonSchema({"type": ["string", "integer"]})]
