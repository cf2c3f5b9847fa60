"""Prune some shards of a model by calling the stages in turn, without Snakemake."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tensorbit.artifacts import read_json
from tensorbit.pipeline.inputs import Inputs
from tensorbit.pipeline.keys import Job, make_plan
from tensorbit.recipe import Recipe
from tensorbit.stages import calibrate, check, dataset, download, gradients, prune, rank, verify, windows
from tensorbit.stages.work import Work


class Shards:
    """`recipe.model` is a folder. A killed caller goes on from what `results` holds."""

    def __init__(self, recipe: Recipe, results: Path, starts: list[int] | None = None) -> None:
        inputs = Inputs(results)
        self.plan, self.results, self.device = make_plan([recipe], inputs, starts), results, recipe.device
        inputs.save()
        self.model = Path(str(self.plan.model.folder))
        own = self.plan.model.files | self.plan.of("windows")[0].own
        self.work = Work({Path(path): (inputs.stamps[path], sha256) for path, sha256 in own.items()})
        self.manifest = self._file("download", "source.json")
        self.work.run(partial(download.download, self.manifest, self.plan.model.identity, self.model))

    def provenance(self) -> dict[str, Any]:
        """What all shards have in common."""
        return {"source": read_json(self.manifest)["source"], "recipe": self.plan.of("prune")[0].settings["recipe"]}

    def prune(self, shard: int, inputs: dict[str, Any]) -> Path:
        """The folder of the shard's parts. `inputs` come from `calibrate`."""
        job = self.plan.of("prune")[shard]
        common = {"device": self.device, "work": self.work, **job.settings, **inputs}
        self.work.run(partial(prune.prune, self.model, self.manifest, self.results / job.folder, **common))
        return self.results / job.folder

    def verify(self, shard: int, parts: Path) -> None:
        verify.verify(self.model, parts, parts / "verified.json", self.provenance()["recipe"], shard)

    def calibrate(self) -> dict[str, Any]:
        """The inputs of the prune stage."""
        checked, found = self._file("check"), dict[str, Any]()
        check.check(checked, **self.plan.of("check")[0].settings, cluster=False, downloaded="", model=self.model)
        if "windows" not in self.plan.of("prune")[0].needs:
            return found
        found |= {"windows": self._file("windows", "windows.part"), "text": self._file("windows", "windows.json")}
        self._once(
            "windows", partial(self._windows, self.plan.of("windows")[0], found["windows"], found["text"], checked)
        )
        data = self.model, found["windows"]
        if self.plan.of("calibrate"):
            found["states"] = self._file("calibrate")
            self._once("calibrate", partial(calibrate.calibrate, *data, found["states"]))
        if self.plan.of("gradients"):
            found["gradients"] = self._file("gradients")
            self._once("gradients", partial(gradients.gradients, *data, found["gradients"]))
        if self.plan.of("rank"):
            found["harm"] = self._file("rank", "harm.json")
            self._once("rank", partial(rank.rank, *data, found["gradients"], found["harm"]))
        return found

    def _windows(self, job: Job, tokens: Path, record: Path, checked: Path, count: int, **settings: Any) -> None:
        files = list(map(Path, job.own))
        if "text" in job.after:
            files = [self.results / job.after["text"]]
            dataset.dataset(files[0], job.settings["text"])
        settings = {"column": "", "seed": 0, "samples": count, "work": self.work, **settings}
        windows.windows(tokens, record, **settings, files=files, checked=[checked], model=None if files else self.model)

    def _file(self, stage: str, name: str = "") -> Path:
        return self.results / self.plan.of(stage)[0].folder / name

    def _once(self, stage: str, function: Callable[..., None]) -> None:
        if not (done := self._file(stage, "done")).exists():
            self.work.run(partial(function, **self.plan.of(stage)[0].settings, device=self.device))
            done.touch()
