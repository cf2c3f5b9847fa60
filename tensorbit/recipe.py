"""The settings of a run: their defaults, what follows from them, and which go together (config/README.md)."""

import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass
from pydantic.fields import FieldInfo

from tensorbit.compress.strategies import MAGNITUDE, STRATEGIES, Strategy, strategy_of
from tensorbit.data.probes import NONE, SHIPPED
from tensorbit.devices import DEVICES
from tensorbit.errors import TensorbitError, suggest
from tensorbit.models.tasks import ENCODERS
from tensorbit.number_formats import SOURCE_BITS
from tensorbit.pattern import Pattern
from tensorbit.provenance import Compression, Goal
from tensorbit.setting_types import (
    AUTO,
    Bits,
    BitsOrAuto,
    DenseShare,
    FileSize,
    Name,
    Names,
    Samples,
    Share,
    Sparsity,
    Text,
    Tokens,
    choice_of,
    is_auto,
    items_of,
    letters_of,
    number_type,
    whole_number,
)
from tensorbit.sizes import has_decimal_comma
from tensorbit.storage import local_path
from tensorbit.targets import GGUF, TARGETS, TENSORBIT, Target

METHODS = ("ehap", "magnitude")
SELF = "self"  # the default text, a part of which the model samples
TEXTS = "calibration", "evaluation", "distill_text"
TEXT_KEYS = ("model", "revision", "base_model", "gguf_base", *TEXTS, "text_column", "prompt", "probes", "results")
SWEPT = ("sparsity", "strategy", "bits", "keep_dense", "max_size")
# How many samples each use takes by default.
WINDOWS = {"calibration": 112, "evaluation": 16}  # or images
DOCUMENTS = {"calibration": 512, "evaluation": 256}  # for an encoder
PLAIN_TABLE_WIDTHS = (SOURCE_BITS, 8, 4)  # a table of these is rounded to nearest, unless there are statistics anyway


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Recipe:
    """Tensorbit's settings. config/README.md explains each."""

    model: Name = "HuggingFaceTB/SmolLM2-135M"
    revision: Name = "main"
    base_model: Name | None = None
    max_size: FileSize | None = None
    target: choice_of(TARGETS) = TENSORBIT.name
    gguf_base: Name | None = None
    sparsity: Sparsity = Pattern(2, 4)
    bits: BitsOrAuto = SOURCE_BITS
    table_bits: Bits | None = None
    method: choice_of(METHODS) = "ehap"
    strategy: choice_of(STRATEGIES) = "Iterative"
    damping: number_type() = 0.3
    rearrange: Annotated[bool | None, Field(description="true or false")] = None
    ignore: Names = ()
    keep_whole: Names = ()
    keep_dense: DenseShare = 0.0
    shards: whole_number(1, 1024) = 1
    calibration: Name = SELF
    calibration_samples: Samples = None
    sequence_length: whole_number(2) = 256
    evaluation: Name = SELF
    evaluation_samples: Samples = None
    text_column: Text = ""
    distill_tokens: Tokens = 0
    distill_text: Name | None = None
    distill_rate: Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")] = 0.0025
    distill_devices: whole_number(1, 64) = 1
    probes: Name = SHIPPED
    compare_with: Names = ()
    max_kl: Annotated[number_type() | None, Field(description="a number of 0 or more")] = None
    min_kept: Annotated[Share | None, Field(description="a share from 0 to 1, such as 0.8 or 80%")] = None
    device: choice_of(DEVICES) = "auto"
    threads: whole_number(0) = 0
    seed: whole_number(0, 1 << 62) = 0
    prompt: Text = "The capital of France is"
    max_tokens: whole_number(1) = 32
    results: Name = "results"

    @property
    def goal(self) -> Goal | None:
        """None if the settings leave nothing to choose."""
        free_bits = self.bits == AUTO
        free_pattern = self.keep_dense == AUTO and self.sparsity is not None
        if not (free_bits or free_pattern or self.max_size):
            return None
        goal = Goal(free_bits=free_bits, free_table_bits=free_bits and not self.table_bits, free_pattern=free_pattern)
        if self.max_size is None:
            return goal.replace(max_kl=self.max_kl)
        if self.max_size.byte_count:
            return goal.replace(max_bytes=self.max_size.byte_count)
        if self.max_size.bits_per_weight:
            return goal.replace(max_bits_per_weight=self.max_size.bits_per_weight)
        return goal.replace(max_share=self.max_size.share)

    @property
    def approach(self) -> Strategy:
        changes_layers = self.sparsity is not None or self.bits != SOURCE_BITS
        return strategy_of(self.method, self.strategy) if changes_layers else MAGNITUDE

    @property
    def rearranges(self) -> bool:
        """`rearrange`, where it has an effect. A goal does unless it is told not to."""
        wanted = self.goal is not None and not self.gguf_base if self.rearrange is None else self.rearrange
        return wanted and self.prunes_with_data

    @property
    def width(self) -> int:
        """`bits`, where they are fixed."""
        return SOURCE_BITS if self.bits == AUTO else self.bits

    @property
    def table_width(self) -> int:
        """`table_bits`, or its default."""
        if self.table_bits:
            return self.table_bits
        return 8 if self.width < SOURCE_BITS and TARGETS[self.target].table_formats else SOURCE_BITS

    @property
    def dense_share(self) -> float:
        """`keep_dense`, where it is a number and has an effect."""
        return self.keep_dense if self.sparsity and self.keep_dense != AUTO else 0.0

    @property
    def prunes_with_data(self) -> bool:
        return self.sparsity is not None and self.approach.calibrated

    @property
    def rounds(self) -> bool:
        return self.bits != SOURCE_BITS or self.table_width < SOURCE_BITS

    @property
    def needs_statistics(self) -> bool:
        """A goal is planned from them. They also serve a head, and layers that are rounded and not pruned."""
        if not self.approach.calibrated:
            return self.goal is not None
        leaves_layers_unpruned = self.sparsity is None or bool(self.keep_dense or self.ignore)
        solves_table = self.table_width not in PLAIN_TABLE_WIDTHS
        return self.goal is not None or solves_table or (leaves_layers_unpruned and self.bits != SOURCE_BITS)

    @property
    def needs_calibration(self) -> bool:
        return self.approach.calibrated or self.dense_share > 0 or self.needs_statistics

    @property
    def label(self) -> str:
        """Starts the name of its folder."""
        form = str(self.sparsity or "dense").replace(":", "of")
        if self.goal:
            form = re.sub(r"\W+", "_", str(self.goal).rpartition(" ")[2])
        elif self.width < SOURCE_BITS:
            form += f"_int{self.bits}"
        if self.target != TENSORBIT.name:
            form += "_" + self.target.replace("-", "_")
        return f"{form}-{self.approach.name.lower()}"

    def samples(self, role: str, task: str) -> int:
        defaults = DOCUMENTS if task in ENCODERS else WINDOWS
        return getattr(self, f"{role}_samples") or defaults[role]

    def compression(self) -> Compression:
        """The settings that shape the weights, apart from the calibration windows and the shards."""
        settings = Compression(
            sparsity=str(self.sparsity or "none"),
            ignore=sorted(self.ignore),
            keep_dense=self.dense_share,
            method=MAGNITUDE.name,
        )
        if self.keep_whole:
            settings = settings.replace(keep_whole=sorted(self.keep_whole))
        if self.goal:
            settings = settings.replace(goal=self.goal)
        if self.target != TENSORBIT.name:
            settings = settings.replace(target=self.target)
        if self.width < SOURCE_BITS:
            settings = settings.replace(bits=self.width)
        if self.table_width < SOURCE_BITS:
            settings = settings.replace(table_bits=self.table_width)
        if self.approach.calibrated:
            settings = settings.replace(
                method=self.method, strategy=self.strategy, damping=self.damping, seed=self.seed
            )
        if self.rearranges:
            settings = settings.replace(rearrange=True)
        return settings


def without_default(name: str) -> str:
    """The TEXT of `self+TEXT` or of `TEXT+self`. Any other name stays as it is, and so does that of a file."""
    found = re.fullmatch(rf"{SELF}\s*\+\s*(.+)|(.+?)\s*\+\s*{SELF}", name, re.IGNORECASE | re.DOTALL)
    if found is None or local_path(name).exists():
        return name
    return found[1] or found[2]


def config_schema() -> dict[str, Any]:
    """What workflow/schemas/config.schema.yaml holds. Any key may be empty, and some may be lists."""
    schema = TypeAdapter(Recipe).json_schema()
    for key, field in schema["properties"].items():
        del field["title"]
        if "anyOf" in field:  # it may be empty already
            continue
        kind = {word: field.pop(word) for word in list(field) if word not in ("default", "description", "examples")}
        field["anyOf"] = [kind, {"type": "null"}]
        if key in SWEPT:
            field["anyOf"].insert(1, {"type": "array", "items": dict(kind)})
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


def _fields() -> dict[str, FieldInfo]:
    return Recipe.__pydantic_fields__  # type: ignore[attr-defined]


def require_known(config: Mapping[Any, Any]) -> None:
    for key in config:
        if key not in _fields():
            raise TensorbitError(f"Unknown setting {key!r}. {suggest(str(key), _fields())}")


def parse_recipes(config: Mapping[Any, Any]) -> list[Recipe]:
    """One recipe for each combination of the values that the config lists. An empty value means the default."""
    require_known(config)
    given = {key: value for key, value in config.items() if value is not None}
    swept = {key: _swept_values(key, given[key]) for key in SWEPT if key in given}
    recipes = []
    for combination in itertools.product(*swept.values()):
        recipes.append(_recipe(_with_open_choices(given | dict(zip(swept, combination, strict=True)))))
    _require_sense(recipes)
    distinct = {str(recipe.compression()): recipe for recipe in recipes}
    return list(distinct.values())


def _with_open_choices(settings: dict[str, Any]) -> dict[str, Any]:
    """A goal of size chooses whatever the user has not: the bits, and whether to prune."""
    if "max_size" in settings:
        settings = {"bits": AUTO, **settings}
    wants_small = "max_size" in settings or is_auto(settings.get("bits"))
    if wants_small and "sparsity" not in settings:
        # In another runtime's file, pruning saves nothing.
        is_export = letters_of(str(settings.get("target", TENSORBIT.name))) != TENSORBIT.name
        stays_dense = is_export and "keep_dense" not in settings
        settings = {"sparsity": "none", **settings} if stays_dense else {"keep_dense": AUTO, **settings}
    return settings


def _swept_values(key: str, value: Any) -> list[Any]:
    if key == "keep_dense" and re.fullmatch(r"\s*0,[1-9]\d*\s*", str(value)):  # a decimal comma, and no sweep
        return [value]
    if key == "max_size" and has_decimal_comma(str(value)):
        return [value]
    values = items_of(value)
    if not values:
        raise TensorbitError(f"{key} is empty. Give a value, or leave the key out.")
    return values


def _require_sense(recipes: list[Recipe]) -> None:
    """Refuse settings that are each allowed, and do not go together."""
    for recipe in recipes:
        _require_goal(recipe)
        _require_width(TARGETS[recipe.target], "bits", recipe.width)
        _require_width(TARGETS[recipe.target], "table_bits", recipe.table_width)
    if all(recipe.keep_dense == AUTO and not recipe.goal for recipe in recipes):
        raise TensorbitError("keep_dense=auto chooses the layers to prune, and sparsity is none. Use bits=auto.")
    if not any(recipe.sparsity or recipe.bits != SOURCE_BITS or recipe.table_width < SOURCE_BITS for recipe in recipes):
        raise TensorbitError("With `sparsity: none` and 16 bits there is nothing to do. Set `bits` to 8 or 4.")
    recipe = recipes[0]
    if recipe.rearrange and recipe.method == MAGNITUDE.name:
        raise TensorbitError("rearrange needs the calibration text, which method=magnitude ignores. Leave one out.")
    if recipe.gguf_base and recipe.target != GGUF.name:
        raise TensorbitError("gguf_base is for target=gguf. Set that, or leave it out.")
    if recipe.gguf_base and (recipe.rearrange or recipe.distill_tokens):
        raise TensorbitError("With gguf_base, only matrices can change. Leave out rearrange and distill_tokens.")
    if recipe.min_kept and recipe.probes.lower() == NONE:
        raise TensorbitError("min_kept is measured on the probes, and `probes` is none. Leave one of them out.")
    if recipe.probes in map(without_default, (recipe.calibration, recipe.distill_text or "")):
        raise TensorbitError("The probes must stay out of calibration and training. Give them a file of their own.")


def _require_width(target: Target, setting: str, bits: int) -> None:
    stored = {SOURCE_BITS, *(row.bits for row in target.formats(is_table=setting == "table_bits"))}
    if bits not in stored:
        choices = ", ".join(map(str, sorted(stored)))
        raise TensorbitError(f"{setting} is {bits}, which target={target.name} cannot store. Choose from {choices}.")


def _require_goal(recipe: Recipe) -> None:
    if recipe.goal is None:
        return
    if recipe.max_size is None and not recipe.max_kl:
        choice = "bits=auto" if recipe.bits == AUTO else "keep_dense=auto"
        raise TensorbitError(
            f"{choice} needs a goal. Add the most that it may lose, such as max_kl=0.05, "
            "or a size, such as max_size=100MB."
        )
    if recipe.method == MAGNITUDE.name:
        raise TensorbitError(
            "A goal is planned from the calibration text, which method=magnitude ignores. Leave it out."
        )
