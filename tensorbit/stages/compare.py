"""Compare all the recipes of a sweep, in one table and one page."""

from pathlib import Path

from tensorbit.artifacts import write_bytes
from tensorbit.evaluate.results import Headline
from tensorbit.report.sweep import SweepRow, render_sweep, sweep_summary, sweep_table, with_pick
from tensorbit.report.tables import write_table


def compare(headlines: list[Path], comparison: Path, page: Path, summary: Path) -> None:
    rows = []
    for number, path in enumerate(headlines, 1):
        recipe_folder = path.parent.parent
        rows.append(SweepRow(number, Headline.read(path), recipe_folder.name))
    rows = with_pick(rows)
    write_bytes(summary, sweep_summary(rows).encode())
    write_table(comparison, sweep_table(rows))
    write_bytes(page, render_sweep(rows).encode())
