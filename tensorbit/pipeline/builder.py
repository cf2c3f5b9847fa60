"""What a stage is, and the builder to which the stages' definitions add their jobs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from tensorbit.artifacts import digest
from tensorbit.data.probes import Probe
from tensorbit.pipeline.costs import Cost, Workload
from tensorbit.pipeline.graph import PLAN_ROLE, Job
from tensorbit.pipeline.inputs import SourceModel
from tensorbit.pipeline.peers import Peer
from tensorbit.pipeline.texts import Text
from tensorbit.provenance import Attempt
from tensorbit.recipe import Recipe
from tensorbit.records import Record

Settings = TypeVar("Settings", bound=Record)
KEY_LENGTH = 12  # hexadecimal digits


class Freed(Enum):
    """When `tensorbit clean` may delete a stage's large files."""

    NEVER = "never"
    ALWAYS = "always"
    ONCE_MERGED = "once its recipe's model.tbm is sound"
    ON_REQUEST = "with --downloads"


@dataclass(frozen=True)
class Stage(Generic[Settings]):
    name: str  # of its rule, of its function, and in its jobs' folders
    module: str  # in tensorbit.stages, which has that function
    label: str  # what it does, for people. steps.py fills in {verb}, {part}, {samples}, {model} and {target}.
    settings: type[Settings]
    cost: Callable[[Job, Workload], Cost]
    version: int = 1  # raise it when the stage's files would change. That reruns it, and all that depends on it.
    freed: Freed = Freed.NEVER


@dataclass(frozen=True, eq=False)
class Builder:
    """The jobs of one recipe. The builders of a sweep share `jobs`."""

    recipe: Recipe
    sweep: list[Recipe]
    model: SourceModel
    texts: dict[str, Text]
    probes: list[Probe]
    peers: list[Peer]
    base: Peer | None  # of gguf_base
    shards: int | list[int]  # a count, for an even split, or the first block of each
    jobs: dict[str, Job]
    attempts: tuple[Attempt, ...] = ()  # earlier plans for the recipe's KL floor

    @property
    def model_folder(self) -> str:
        """Under the results. It holds all the jobs of one source model."""
        name = re.sub(r"[^\w.-]+", "_", self.model.identity.name.rpartition("/")[2], flags=re.ASCII)
        return f"{name.strip('.')[:60] or 'model'}-{key_of(self.model.identity.as_json())}"

    @property
    def shard_count(self) -> int:
        return self.shards if isinstance(self.shards, int) else len(self.shards)

    def add(
        self,
        stage: Stage[Settings],
        settings: Settings,
        needs: dict[str, str] | None = None,
        *,
        after: dict[str, str] | None = None,
        parent: str | None = None,
        shard: int | None = None,
        folder: str | None = None,
        user_files: dict[str, str] | None = None,
    ) -> str:
        """Add a job unless it is there, and return its folder. That lies in `parent`, or in the model's folder."""
        needs = needs or {}
        if folder is None:
            keyed_needs = {role: need for role, need in needs.items() if role != PLAN_ROLE}
            key = key_of([stage.version, settings.as_json(), keyed_needs])
            name = stage.name if shard is None else f"{stage.name}-{shard}"
            folder = f"{parent or self.model_folder}/{name}-{key}"
        if folder not in self.jobs:
            self.jobs[folder] = Job(
                stage=stage.name,
                folder=folder,
                settings=settings.as_json(),
                needs=needs,
                after=after or {},
                user_files=user_files or {},
            )
        return folder


def key_of(value: object) -> str:
    return digest(value)[:KEY_LENGTH]
