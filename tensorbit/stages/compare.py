"""One table for all the recipes of a sweep."""

from pathlib import Path

import pandas as pd

from tensorbit.artifacts import read_json, write_bytes
from tensorbit.evaluate.tables import write_table


def compare(headlines: list[Path], comparison: Path, summary: Path) -> None:
    rows = [{**read_json(path), "folder": path.parent.parent.name} for path in headlines]
    table = pd.DataFrame(rows).dropna(axis="columns", how="all")
    write_bytes(summary, table.to_string(index=False, float_format="{:.3f}".format).encode())
    write_table(comparison, table)
