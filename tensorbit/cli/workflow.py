"""`tensorbit run` calls the function of that name, and turns its result into JSON and an exit status."""

import sys
from contextlib import redirect_stdout
from typing import Any

import tensorbit
from tensorbit.cli.common import json_on_failure, print_json
from tensorbit.cli.run_help import SNAKEMAKE_HELP, run_help
from tensorbit.driver.arguments import workflow_root
from tensorbit.driver.results import Estimate, Result
from tensorbit.driver.running import gate_failure
from tensorbit.errors import MISSED_GATE, say
from tensorbit.progress import printable

JSON = "--json"


def run(arguments: list[str]) -> int:
    if "--help" in arguments or "-h" in arguments:
        print(run_help(workflow_root() / "config/README.md"))
        return 0
    wants_json = JSON in arguments
    flags = ["--help"] if SNAKEMAKE_HELP in arguments else [word for word in arguments if word != JSON]
    with json_on_failure(wants_json), redirect_stdout(sys.stderr if wants_json else sys.stdout):
        result = tensorbit.run(flags=flags)
    fields, failure = _described(result)
    if wants_json:
        print_json(fields)
    if failure:
        say(printable(f"error: {failure}"))
    return MISSED_GATE if failure else 0


def _described(result: Any) -> tuple[dict[str, object], str]:
    """Its fields, and why it fails its gates, if it does."""
    if result is None:
        return {}, ""
    if isinstance(result, Estimate):
        return vars(result), ""
    if isinstance(result, Result):
        return vars(result), gate_failure([result.missed_gates])
    failure = gate_failure(list(result["missed_gates"]))
    return {"passed": not failure, **result.attrs, "recipes": result.to_dict("records")}, failure
