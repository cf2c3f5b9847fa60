"""Walk the job graph in this process, without Snakemake, as tb-prune does."""

from pathlib import Path

from tensorbit.artifacts import write_bytes
from tensorbit.machine import available_cores
from tensorbit.pipeline.definitions import build_graph
from tensorbit.pipeline.graph import Job
from tensorbit.pipeline.inputs import Inputs
from tensorbit.pipeline.making import READ_EARLY
from tensorbit.pipeline.request import JobRequest
from tensorbit.recipe import Recipe
from tensorbit.stages.context import JobContext
from tensorbit.storage import Folder

DONE = "done"  # the file that marks a finished job


class LocalRun:
    """A killed caller goes on from what `results` holds."""

    def __init__(self, recipe: Recipe, results: Path, starts: list[int] | None = None) -> None:
        """`starts` gives the first block of each shard, in place of an even split."""
        self.recipe = recipe
        self.results = Folder(results)
        self.inputs = Inputs(results)
        self.graph = build_graph([recipe], self.inputs, starts)
        self.inputs.save()

    def make(self, job: Job) -> Path:
        """Run a job, after all that it reads, unless it is finished. Returns its folder."""
        output = self.results.root / job.folder
        if (output / DONE).exists():
            return output
        for role, folder in job.reads.items():
            if not role.startswith(READ_EARLY):  # that only spares a download, and the model is here
                self.make(self.graph.jobs[folder])
        request = JobRequest.of(job, self.graph, self.recipe, self.inputs.stamps, cluster=False)
        watched = {Path(path): before for path, before in request.user_files.items()}
        JobContext(request, self.results, output, self.recipe.threads or available_cores(), watched).run()
        write_bytes(output / DONE, b"")
        return output
