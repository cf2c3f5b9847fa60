"""One table and one plot for all the recipes of a sweep."""

from pathlib import Path

import pandas as pd

from tensorbit.artifacts import read_json, write_bytes
from tensorbit.report.page import render_sweep
from tensorbit.report.tables import write_table

PICK = "smallest that passes"


def compare(headlines: list[Path], comparison: Path, page: Path, summary: Path) -> None:
    rows = [{**read_json(path), "pick": "", "folder": path.parent.parent.name} for path in headlines]
    if passing := [row for row in rows if row["passes"]]:
        min(passing, key=lambda row: (round(row["size_ratio"], 3), row["kl_divergence"]))["pick"] = PICK
    table = pd.DataFrame(rows).drop(columns="missed").dropna(axis="columns", how="all")
    shown = table.drop(columns=["dense_perplexity", "top1_agreement"], errors="ignore")
    write_bytes(summary, shown.to_string(index=False, float_format="{:.3f}".format).encode())
    write_table(comparison, table)
    write_bytes(page, render_sweep(table.to_dict("records")).encode())
