"""What a stage's function is given: its settings, its files, and a guard against inputs that change."""

import gc
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from tensorbit.artifacts import file_digest, stamp
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models.source import open_source
from tensorbit.pipeline.builder import Settings
from tensorbit.pipeline.definitions import STAGES
from tensorbit.pipeline.graph import PLAN_ROLE
from tensorbit.pipeline.inputs import SourceFolder
from tensorbit.pipeline.request import JobRequest, Watched
from tensorbit.planning.plan import Plan
from tensorbit.storage import Folder

RESTARTS = 4


class Touched(Exception):
    """An input has its old content, but may have had another meanwhile."""


@dataclass
class JobContext(Generic[Settings]):
    request: JobRequest
    results: Folder
    output: Path  # the folder in which it writes
    threads: int
    watched: dict[Path, Watched]  # the files that it reads

    @property
    def settings(self) -> Settings:
        job = self.request.job
        return STAGES[job.stage].settings.model_validate(job.settings)

    @property
    def device(self) -> str:
        return self.request.device

    def source_path(self, folder: SourceFolder) -> Path:
        """Where one of the source's folders lies: the user's own, or the download."""
        if folder.path:
            return Path(folder.path)
        return self.results.root / Path(self.request.job.folder).parts[0] / "files" / folder.place

    def open_source(self) -> Store:
        """The dense model."""
        return open_source(*map(self.source_path, self.request.model.folders))

    def has(self, role: str) -> bool:
        return role in self.request.job.reads

    def input(self, role: str, name: str = "") -> Path:
        """A file of the job that it reads in that role, or that job's folder. Its rule must declare the file."""
        return self.results.root / self.request.job.reads[role] / name

    def inputs(self, role: str, name: str = "") -> list[Path]:
        """Likewise, for the numbered roles "shard 0", "shard 1" and so on."""
        roles = [numbered for numbered in self.request.job.reads if numbered.rpartition(" ")[0] == role]
        return [self.input(numbered, name) for numbered in roles]

    def plan(self) -> Plan:
        return Plan.read(self.input(PLAN_ROLE, "plan.json"))

    def keep(self, path: Path) -> None:
        """Take a finished piece somewhere that outlives this machine."""
        self.results.store(str(path.relative_to(self.results.root)))

    def confirm_inputs(self) -> None:
        """Call before a result gets its name. One from a changed input would be filed under the wrong digest."""
        touched = False
        for path, before in self.watched.items():
            now = list(stamp(path)) if path.is_file() else None
            if now == before.stamp:
                continue
            if now is None or file_digest(path) != before.sha256:
                raise TensorbitError(f"{path} changed during the run. Run the same command again.")
            self.watched[path] = Watched(now, before.sha256)
            touched = True
        if touched:
            raise Touched

    def run(self) -> None:
        """Call the stage's function. If an input was only touched, it starts again from its last finished piece."""
        stage = STAGES[self.request.job.stage]
        module = importlib.import_module(f"tensorbit.stages.{stage.module}")
        function: Callable[[JobContext[Settings]], None] = getattr(module, stage.name)
        for _ in range(RESTARTS):
            try:
                self.confirm_inputs()
                function(self)
                self.confirm_inputs()
            except Touched:
                pass
            else:
                return
            gc.collect()  # or the model of this attempt would stay in memory beside the next one's
        raise TensorbitError("Something keeps touching the model or the text. Run the same command when it has ended.")
