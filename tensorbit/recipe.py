"""The settings of a run: their defaults, and every way that users write them (config/README.md)."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError, WithJsonSchema
from pydantic.dataclasses import dataclass

from tensorbit.compress.strategies import MAGNITUDE, STRATEGIES, Strategy, strategy_of
from tensorbit.data.probes import NONE, SHIPPED
from tensorbit.devices import DEVICES
from tensorbit.errors import TensorbitError, suggest
from tensorbit.models.tasks import ENCODERS
from tensorbit.pattern import Pattern, parse_sparsity

METHODS = ("ehap", "magnitude")
SELF = "self"  # text that the model samples
TEXTS = "calibration", "evaluation", "distill_text"
TEXT_KEYS = ("model", "revision", *TEXTS, "text_column", "prompt", "probes", "results")
SWEPT = ("sparsity", "strategy", "bits", "keep_dense")
MOST_TOKENS = 1 << 30  # to distill on, since their windows are held in memory
SAMPLES = {"calibration": (64, 512), "evaluation": (16, 256)}  # windows or images, and an encoder's documents
FULL = 16  # bits: as the source has them


def _choice(choices: Collection[str]) -> Any:
    def match(value: Any) -> str:
        for choice in choices:
            if re.sub(r"[\s_-]", "", str(value)).lower() == choice.lower():
                return choice
        raise ValueError(f"is unknown. {suggest(str(value), choices)}")

    spellings = ("".join(f"[{letter}{letter.upper()}]" for letter in choice.lower()) for choice in choices)
    schema = {"type": "string", "pattern": "|".join(word.replace("][", "][ _-]?[") for word in spellings)}
    return Annotated[str, PlainValidator(match), WithJsonSchema({**schema, "examples": list(choices)})]


def _percent(value: Any) -> Any:
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", str(value))
    return float(found[1]) / 100 if found else value


def _number(below: float | None = None) -> Any:
    limit = "or more" if below is None else f"up to, but not including, {below:g}"
    hint = f"a number of 0 {limit}, with a point for decimals"
    return Annotated[float, Field(ge=0, lt=below, allow_inf_nan=False, description=hint), BeforeValidator(_percent)]


def _whole(least: int, most: int = 1 << 31) -> Any:
    return Annotated[int, Field(ge=least, le=most, description=f"a whole number from {least} to {most}")]


def _bits(value: Any) -> int:
    if not (found := re.fullmatch(r"\s*(?:int)?(16|8|4)(?:\.0)?(?:[ -]?bits?)?\s*", str(value), re.IGNORECASE)):
        raise ValueError("is not allowed. Give 16, 8 or 4.")
    return int(found[1])


def _tokens(value: Any) -> int:
    plain = re.sub(r"(?<=\d)[_,](?=\d{3})|\s", "", str(value).lower())
    if found := re.fullmatch(r"(\d*\.?\d+(?:e\+?\d)?)([kmb]?)", plain):
        count = float(found[1]) * 1024 ** " kmb".index(found[2] or " ")
        if count <= MOST_TOKENS and (found[2] or count % 1 == 0):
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


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) and not isinstance(value, Pattern) else [value]


Text = Annotated[str, PlainValidator(_text), WithJsonSchema({"type": ["string", "number"]})]
Name = Annotated[str, PlainValidator(_name), WithJsonSchema({"type": ["string", "number"], "minLength": 1})]
Names = Annotated[tuple[Name, ...], BeforeValidator(_items), WithJsonSchema({"type": ["string", "array"]})]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_percent)]
Bits = Annotated[int, PlainValidator(_bits), WithJsonSchema({"enum": [16, 8, 4, "16", "8", "4"]})]
Tokens = Annotated[int, PlainValidator(_tokens), WithJsonSchema({"type": ["string", "number"]})]
Samples = Annotated[_whole(1) | None, Field(description="a whole number of 1 or more")]
Sparsity = Annotated[Pattern | None, PlainValidator(parse_sparsity), WithJsonSchema({"type": ["string", "integer"]})]


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Recipe:
    """Tensorbit's settings. config/README.md explains each."""

    model: Name = "HuggingFaceTB/SmolLM2-135M"
    revision: Name = "main"
    sparsity: Sparsity = Pattern(2, 4)
    bits: Bits = FULL
    table_bits: Bits | None = None
    method: _choice(METHODS) = "ehap"
    strategy: _choice(STRATEGIES) = "Iterative"
    damping: _number() = 0.3
    ignore: Names = ()
    keep_dense: _number(below=1) = 0.0
    shards: _whole(1, 1024) = 1
    calibration: Name = SELF
    calibration_samples: Samples = None
    sequence_length: _whole(2) = 256
    evaluation: Name = SELF
    evaluation_samples: Samples = None
    text_column: Text = ""
    distill_tokens: Tokens = 0
    distill_text: Name | None = None
    distill_rate: Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")] = 0.0025
    distill_devices: _whole(1, 64) = 1
    probes: Name = SHIPPED
    max_kl: Annotated[_number() | None, Field(description="a number of 0 or more")] = None
    min_kept: Annotated[Share | None, Field(description="a share from 0 to 1, such as 0.8 or 80%")] = None
    device: _choice(DEVICES) = "auto"
    threads: _whole(0) = 0
    seed: _whole(0, 1 << 62) = 0
    prompt: Text = "The capital of France is"
    max_tokens: _whole(1) = 32
    results: Name = "results"

    @property
    def approach(self) -> Strategy:
        """With no layer to change, there is nothing to solve."""
        return strategy_of(self.method, self.strategy) if self.sparsity or self.bits < FULL else MAGNITUDE

    @property
    def integers(self) -> dict[str, int]:
        """Those of `bits` and `table_bits` that are below 16."""
        widths = {"bits": self.bits, "table_bits": self.table_bits or (8 if self.bits < FULL else FULL)}
        return {key: width for key, width in widths.items() if width < FULL}

    @property
    def spared(self) -> float:
        return self.keep_dense if self.sparsity else 0.0

    @property
    def label(self) -> str:
        pattern = str(self.sparsity or "dense").replace(":", "of")
        return f"{pattern}{f'_int{self.bits}' * (self.bits < FULL)}-{self.approach.name.lower()}"

    def samples(self, role: str, task: str) -> int:
        return getattr(self, f"{role}_samples") or SAMPLES[role][task in ENCODERS]

    def pruning(self) -> dict[str, Any]:
        """The settings that shape the pruned weights, apart from the calibration windows."""
        settings: dict[str, Any] = {
            "sparsity": str(self.sparsity or "none"),
            "ignore": sorted(self.ignore),
            **self.integers,
        }
        settings["method"] = self.method if self.approach.calibrated else MAGNITUDE.name
        solver = {"strategy": self.strategy, "damping": self.damping, "seed": self.seed}
        return {**settings, "keep_dense": self.spared, **(solver if self.approach.calibrated else {})}


def config_schema() -> dict[str, Any]:
    """What workflow/schemas/config.schema.yaml holds. Any key may be empty, and some may be lists."""
    schema = TypeAdapter(Recipe).json_schema()
    for key, field in schema["properties"].items():
        own = {word: field.pop(word) for word in list(field) if word not in ("default", "description", "examples")}
        del own["title"]
        swept = [{"type": "array", "items": dict(own)}] if key in SWEPT else []
        field["anyOf"] = own.get("anyOf") or [own, *swept, {"type": "null"}]
    schema["properties"]["sparsity"]["default"] = str(Recipe.sparsity)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _recipe(settings: dict[str, Any]) -> Recipe:
    try:
        return Recipe(**settings)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = str(error["loc"][0])
        cause = error.get("ctx", {}).get("error") or f"is not allowed. Give {_fields()[key].description}."
        raise TensorbitError(f"{key}: {settings[key]!r} {cause}") from None


def _fields() -> dict[str, Any]:
    return Recipe.__pydantic_fields__  # type: ignore[attr-defined]


def parse_recipes(config: Mapping[Any, Any]) -> list[Recipe]:
    """One recipe for each combination of the values that the config lists. An empty value means the default."""
    for key in config:
        if key not in _fields():
            raise TensorbitError(f"Unknown setting {key!r}. {suggest(str(key), _fields())}")
    given = {key: value for key, value in config.items() if value is not None}
    swept = {key: _items(given[key]) for key in SWEPT if key in given}
    for key, values in swept.items():
        if key == "keep_dense" and re.fullmatch(r"\s*0,[1-9]\d*\s*", str(given[key])):  # a decimal comma, and no sweep
            values[:] = [given[key]]
        if not values:
            raise TensorbitError(f"{key} is empty. Give a value, or leave the key out.")
    recipes = [_recipe(given | dict(zip(swept, values, strict=True))) for values in itertools.product(*swept.values())]
    if not any(recipe.sparsity or recipe.integers for recipe in recipes):
        raise TensorbitError("With `sparsity: none` and 16 bits there is nothing to do. Set `bits` to 8 or 4.")
    if recipes[0].min_kept and recipes[0].probes.lower() == NONE:
        raise TensorbitError("min_kept is measured on the probes, and `probes` is none. Leave one of them out.")
    if recipes[0].probes in (recipes[0].calibration, recipes[0].distill_text):
        raise TensorbitError("The probes must stay out of calibration and training. Give them a file of their own.")
    return list({str(recipe.pruning()): recipe for recipe in recipes}.values())
