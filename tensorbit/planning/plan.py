"""A plan: the form of every tensor of a model. One rule writes it, and no other stage derives it again."""

from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from tensorbit.artifacts import digest
from tensorbit.number_formats import FORMATS
from tensorbit.pattern import Pattern
from tensorbit.planning.form import Form
from tensorbit.records import Record


def _form_as_json(form: Form) -> dict[str, str | None]:
    return {
        "pattern": str(form.pattern) if form.pattern else None,
        "number_format": form.number_format.name if form.number_format else None,
    }


def _parse_form(value: Form | dict[str, str | None]) -> Form:
    if isinstance(value, Form):
        return value
    pattern = value["pattern"]
    name = value["number_format"]
    return Form(Pattern.parse(pattern) if pattern else None, FORMATS[name] if name else None)


StoredForm = Annotated[Form, PlainValidator(_parse_form), PlainSerializer(_form_as_json)]


class Prediction(Record):
    """What a plan for a goal is expected to give."""

    size: int  # of the target's file, at most
    kl: float
    correction: float  # the factor in `kl` that earlier attempts have taught
    can_lose_more: bool  # whether a smaller or a sparser plan exists


class Plan(Record):
    """plan.json"""

    tensors: dict[str, StoredForm]  # every tensor of the source
    tables: list[str]  # those of them that are a text model's embedding and head
    dense_reasons: dict[str, str]  # for each tensor of a block's layers that the recipe's pattern passes over, why
    prediction: Prediction | None = None

    @property
    def digest(self) -> str:
        """Shards carry it, so that those of two plans are never merged."""
        return digest(self.as_json()["tensors"])[:12]
