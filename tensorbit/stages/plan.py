"""Write what each tensor becomes."""

from tensorbit.artifacts import read_json
from tensorbit.errors import warn
from tensorbit.planning.from_goal import plan_from_goal
from tensorbit.planning.from_settings import ignore_warnings, plan_from_settings
from tensorbit.planning.inventory import BaseFacts, Inventory
from tensorbit.planning.measurements import Measurements
from tensorbit.provenance import Compression
from tensorbit.stages.context import JobContext


def plan(job: JobContext[Compression]) -> None:
    for warning in ignore_warnings(job.settings):
        warn(warning)
    inventory = Inventory.read(job.input("check", "inventory.json"))
    if job.has("layout"):
        inventory = inventory.replace(base=BaseFacts.read(job.input("layout", "base.json")))
    if job.settings.goal:
        measurements = Measurements.read(job.input("measurements", "measurements.json"))
        result = plan_from_goal(inventory, job.settings, measurements)
    else:
        harm = read_json(job.input("ranking", "harm.json")) if job.has("ranking") else {}
        result = plan_from_settings(inventory, job.settings, harm)
    result.write(job.output / "plan.json")
