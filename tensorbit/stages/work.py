"""What a stage that works in pieces needs from whoever runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorbit.artifacts import file_digest, stamp
from tensorbit.errors import TensorbitError
from tensorbit.storage import Folder, open_results

RESTARTS = 4


class Touched(Exception):
    """An input has its old content, but may have had another meanwhile."""


@dataclass
class Work:
    watched: dict[Path, tuple[list[int], str]] = field(default_factory=dict)  # each input's stamp and sha256
    results: Folder | None = None

    def describe(self) -> dict[str, Any]:
        """As JSON, for another process."""
        assert self.results is not None
        place = [self.results.address, str(getattr(self.results, "copies", ""))]
        return {"watched": {str(path): known for path, known in self.watched.items()}, "results": place}

    @classmethod
    def of(cls, described: dict[str, Any]) -> "Work":
        watched, (address, copies) = described["watched"], described["results"]
        return cls({Path(path): tuple(known) for path, known in watched.items()}, open_results(address, Path(copies)))

    def keep(self, path: Path) -> None:
        """Take a finished piece somewhere that outlives this machine."""
        if self.results:
            self.results.store(str(path.relative_to(self.results.root)))

    def confirm(self) -> None:
        """Call before a result gets its name. One from a changed input would be filed under the wrong digest."""
        touched = False
        for path, (then, sha256) in self.watched.items():
            now = stamp(path) if path.is_file() else None
            if now != then:
                if now is None or file_digest(path) != sha256:
                    raise TensorbitError(f"{path} changed during the run. Run the same command again.")
                self.watched[path], touched = (now, sha256), True
        if touched:
            raise Touched

    def run(self, stage: Callable[[], Any]) -> None:
        """A stage whose input was only touched starts again, from its last finished piece."""
        for _ in range(RESTARTS):
            try:
                self.confirm()
                stage()
                return self.confirm()
            except Touched:
                continue
        raise TensorbitError("Something keeps touching the model or the text. Run the same command when it has ended.")
