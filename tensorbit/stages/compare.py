"""One table for all the recipes of a sweep."""

from pathlib import Path

import pandas as pd

from tensorbit.artifacts import write_bytes
from tensorbit.evaluate.tables import write_table
from tensorbit.pipeline.task import Task


def run(task: Task) -> list[Path]:
    rows = [
        {**task.record(role, "headline.json"), "folder": Path(folder).parent.name}
        for role, folder in task.job.needs.items()
    ]
    table = pd.DataFrame(rows).dropna(axis="columns", how="all")
    write_bytes(task.out / "summary.txt", table.to_string(index=False, float_format="{:.3f}".format).encode())
    return [write_table(task.out / "comparison.tsv", table), task.out / "summary.txt"]
