"""The base of the typed records that stages write and read."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, JsonValue

from tensorbit.artifacts import read_json, write_json


class Record(BaseModel):
    """Its JSON holds only the fields that were given.

    So a field that is added with a default changes no stored file and no digest, and older files still open.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")

    def as_json(self) -> dict[str, JsonValue]:
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)

    def write(self, path: Path) -> None:
        write_json(path, self.as_json())

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(read_json(path))

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)
