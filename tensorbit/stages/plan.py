"""Write what each tensor becomes."""

from tensorbit.artifacts import read_json
from tensorbit.planning.from_settings import plan_from_settings
from tensorbit.planning.inventory import Inventory
from tensorbit.provenance import Compression
from tensorbit.stages.context import JobContext


def plan(job: JobContext[Compression]) -> None:
    inventory = Inventory.read(job.input("check", "inventory.json"))
    harm = read_json(job.input("ranking", "harm.json")) if job.has("ranking") else {}
    plan_from_settings(inventory, job.settings, harm).write(job.output / "plan.json")
