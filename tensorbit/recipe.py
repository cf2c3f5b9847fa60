"""The settings of a run: their defaults, and every way that users write them (config/README.md)."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from tensorbit.compress.strategies import STRATEGIES, Strategy, strategy_of
from tensorbit.devices import DEVICES
from tensorbit.errors import TensorbitError, suggest
from tensorbit.pattern import Pattern

METHODS = ("ehap", "magnitude")
SELF = "self"  # text that the model samples
TEXT_KEYS = ("model", "revision", "calibration", "evaluation", "text_column", "prompt", "results")


@dataclass(frozen=True)
class Recipe:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    revision: str = "main"
    sparsity: Pattern = Pattern(2, 4)  # noqa: RUF009
    method: str = "ehap"
    strategy: str = "Iterative"
    damping: float = 0.3
    ignore: tuple[str, ...] = ()
    keep_dense: float = 0.0
    shards: int = 1
    calibration: str = SELF
    calibration_samples: int = 64
    sequence_length: int = 256
    evaluation: str = SELF
    evaluation_samples: int = 16
    text_column: str = ""
    device: str = "auto"
    threads: int = 0
    seed: int = 0
    prompt: str = "The capital of France is"
    max_tokens: int = 32
    results: str = "results"

    @property
    def approach(self) -> Strategy:
        return strategy_of(self.method, self.strategy)

    def pruning(self) -> dict[str, Any]:
        """The settings that shape the pruned weights, apart from the calibration windows."""
        settings = {"sparsity": str(self.sparsity), "method": self.method, "ignore": sorted(self.ignore)}
        solver = {"strategy": self.strategy, "damping": self.damping, "seed": self.seed}
        return {**settings, "keep_dense": self.keep_dense, **(solver if self.approach.calibrated else {})}


def _choice(choices: tuple[str, ...], value: Any) -> str:
    for choice in choices:
        if re.sub(r"[\s_-]", "", str(value)).lower() == choice.lower():
            return choice
    raise ValueError(f"is unknown. {suggest(str(value), choices)}")


def _number(least: float, below: float, value: Any) -> float:
    text = str(value).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if not least <= number < below:
        limit = "or more" if below == math.inf else f"up to, but not including, {below:g}"
        raise ValueError(f"is not allowed. Give a number of {least:g} {limit}, with a point for decimals.")
    return number


def _whole(least: int, value: Any, most: int = 1 << 31) -> int:
    match = re.fullmatch(r"\+?(\d{1,19})(\.0)?", str(value).strip())
    if not match or not least <= int(match[1]) <= most:
        raise ValueError(f"is not allowed. Give a whole number from {least} to {most}.")
    return int(match[1])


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


PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(TEXT_KEYS, _name),
    "sparsity": Pattern.parse,
    "method": partial(_choice, METHODS),
    "strategy": partial(_choice, tuple(STRATEGIES)),
    "damping": partial(_number, 0, math.inf),
    "ignore": lambda value: tuple(_name(item) for item in _items(value)),
    "keep_dense": partial(_number, 0, 1),
    "shards": partial(_whole, 1, most=1024),
    "calibration_samples": partial(_whole, 1),
    "sequence_length": partial(_whole, 2),
    "evaluation_samples": partial(_whole, 1),
    "text_column": _text,
    "device": partial(_choice, DEVICES),
    "threads": partial(_whole, 0),
    "seed": partial(_whole, 0, most=1 << 62),
    "prompt": _text,
    "max_tokens": partial(_whole, 1),
}


def parse_setting(key: str, value: Any) -> Any:
    try:
        return PARSERS[key](value)
    except ValueError as error:
        raise TensorbitError(f"{key}: {value!r} {error}") from error


def parse_recipes(config: Mapping[Any, Any]) -> list[Recipe]:
    """One recipe for each sparsity and strategy that the config lists. An empty value means the default."""
    keys = [field.name for field in fields(Recipe)]
    for key in config:
        if key not in keys:
            raise TensorbitError(f"Unknown setting {key!r}. {suggest(str(key), keys)}")
    given = {key: value for key, value in config.items() if value is not None}
    swept = {key: _items(given.pop(key, str(getattr(Recipe, key)))) for key in ("sparsity", "strategy")}
    for key, values in swept.items():
        if not values:
            raise TensorbitError(f"{key} is empty. Give a value, or leave the key out.")
    common = {key: parse_setting(key, value) for key, value in given.items()}
    recipes = [
        Recipe(sparsity=parse_setting("sparsity", sparsity), strategy=parse_setting("strategy", strategy), **common)
        for sparsity in swept["sparsity"]
        for strategy in swept["strategy"]
    ]
    return list({(recipe.sparsity, recipe.approach): recipe for recipe in recipes}.values())
