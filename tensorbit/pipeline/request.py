"""All that a process needs in order to run one job."""

from typing import NamedTuple

from tensorbit.pipeline.graph import Graph, Job
from tensorbit.pipeline.inputs import SourceModel
from tensorbit.recipe import Recipe
from tensorbit.records import Record


class Watched(NamedTuple):
    """An input, as it was when the run began."""

    stamp: list[int]
    sha256: str


class JobRequest(Record):
    job: Job
    model: SourceModel
    ancestors: list[str]  # the folders of all the jobs that shape it
    user_files: dict[str, Watched]  # that it reads, by path
    device: str
    probes: str
    cluster: bool

    @classmethod
    def of(cls, job: Job, graph: Graph, recipe: Recipe, stamps: dict[str, list[int]], cluster: bool) -> "JobRequest":
        hashes = dict(job.user_files)
        if "source" in job.needs or "source" in job.settings:
            hashes |= graph.model.user_files
        return cls(
            job=job,
            model=graph.model,
            ancestors=[ancestor.folder for ancestor in graph.ancestors(job)],
            user_files={path: Watched(stamps[path], sha256) for path, sha256 in hashes.items()},
            device=recipe.device,
            probes=recipe.probes,
            cluster=cluster,
        )


class RuleRequest(Record):
    """The one param of every rule."""

    request: JobRequest
    results: str  # their address
    copies: str  # the folder of a bucket's local copies
    rule_prefix: str  # the results' folder, as the rules' paths spell it
    gpus: int  # that the job must claim on this machine
