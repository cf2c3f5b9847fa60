"""The jobs of a run. A job's folder is named by a digest of all that shapes its files, so recipes share equal jobs."""

from pydantic import JsonValue

from tensorbit.pipeline.inputs import SourceModel
from tensorbit.records import Record

# The role under which a job needs its recipe's plan. It is in no digest, since the plan lies in the recipe's folder,
# whose name covers all that shapes it. So results that were made before there were plans keep their names.
PLAN_ROLE = "plan"


class Job(Record):
    stage: str
    folder: str  # under the results
    settings: dict[str, JsonValue]  # as its stage's record has them. With `needs`, all that shapes its files.
    needs: dict[str, str] = {}  # other jobs' folders, by role
    after: dict[str, str] = {}  # likewise, but making these again changes nothing here
    user_files: dict[str, str] = {}  # the sha256 of each of the user's texts or images that it reads

    @property
    def reads(self) -> dict[str, str]:
        return self.after | self.needs


class Outcome(Record):
    """The folders in which one recipe's results lie."""

    model: str  # has the model.tbm that ships
    one_shot: str  # has that before any distillation
    quality: str  # has quality.json
    report: str


class Graph(Record):
    jobs: dict[str, Job]  # by folder, each after those that it reads
    model: SourceModel
    outcomes: list[Outcome]
    comparison: str | None  # the folder of a sweep's table

    def of(self, stage: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.stage == stage]

    def ancestors(self, job: Job) -> list[Job]:
        """All the jobs that shape its files, in order."""
        wanted = set(job.needs.values())
        for other in reversed(self.jobs.values()):
            if other.folder in wanted:
                wanted |= set(other.needs.values())
        return [other for other in self.jobs.values() if other.folder in wanted]
