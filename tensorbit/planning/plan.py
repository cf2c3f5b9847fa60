"""A plan: the form of every tensor of a model. One rule writes it, and no other stage derives it again."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from tensorbit.artifacts import digest
from tensorbit.encodings import Entry
from tensorbit.number_formats import FORMATS, SOURCE_BITS, NumberFormat
from tensorbit.pattern import Pattern
from tensorbit.records import Record


def _number_format(value: str | NumberFormat) -> NumberFormat:
    return FORMATS[value] if isinstance(value, str) else value


# plan.json has "2:4" and "int4".
_Pattern = Annotated[Pattern, PlainValidator(Pattern.parse), PlainSerializer(lambda pattern: str(pattern))]
_Format = Annotated[NumberFormat, PlainValidator(_number_format), PlainSerializer(lambda row: row.name)]


@dataclass(frozen=True)
class Form:
    """What a tensor becomes. With neither a pattern nor a number format, it is copied from the source."""

    pattern: _Pattern | None = None
    number_format: _Format | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Form":
        return cls(entry.pattern, entry.number_format)

    @property
    def changes(self) -> bool:
        return self.pattern is not None or self.number_format is not None

    @property
    def bits(self) -> int:
        return self.number_format.bits if self.number_format else SOURCE_BITS

    def applied_to(self, source: Entry, transposed: bool) -> Entry:
        """The container's entry for a tensor of the source."""
        if not self.changes:
            return source
        return replace(source, pattern=self.pattern, number_format=self.number_format, transposed=transposed)

    def __str__(self) -> str:
        return f"{self.pattern or 'dense'} at {self.bits} bits"


class Prediction(Record):
    """What a plan for a goal is expected to give."""

    size: int  # of model.tbm, at most
    kl: float
    correction: float  # the factor in `kl` that earlier attempts have taught
    can_lose_more: bool  # whether a smaller or a sparser plan exists


class Plan(Record):
    """plan.json"""

    tensors: dict[str, Form]  # every tensor of the source
    tables: list[str]  # those of them that are a text model's embedding and head
    dense_reasons: dict[str, str]  # for each tensor of a block's layers that the recipe's pattern passes over, why
    prediction: Prediction | None = None

    @property
    def digest(self) -> str:
        """Shards carry it, so that those of two plans are never merged."""
        return digest(self.as_json()["tensors"])[:12]
