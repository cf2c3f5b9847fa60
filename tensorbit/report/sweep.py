"""Compare the recipes of a sweep: in a table, on a page, and in the terminal."""

from typing import NamedTuple

import pandas as pd

from tensorbit.evaluate.results import Headline
from tensorbit.report.rendering import Axes, Point, axis_top, render_template

PICK = "smallest that passes"
PLOT_HEIGHT = 240


class SweepRow(NamedTuple):
    number: int  # from 1
    headline: Headline
    folder: str
    pick: str = ""  # PICK for one row at most


class SweepPlot(NamedTuple):
    title: str
    axes: Axes
    points: list[tuple[SweepRow, Point]]


def with_pick(rows: list[SweepRow]) -> list[SweepRow]:
    """Mark the smallest model that passes. Among those of nearly one size, the lowest KL divergence wins."""
    passing = [row for row in rows if row.headline.passes]
    best = min(passing, key=lambda row: (round(row.headline.size_ratio, 3), row.headline.kl_divergence), default=None)
    return [row._replace(pick=PICK) if row is best else row for row in rows]


def sweep_table(rows: list[SweepRow]) -> pd.DataFrame:
    table = pd.DataFrame([{**row.headline.as_json(), "pick": row.pick, "folder": row.folder} for row in rows])
    return table.drop(columns="missed").dropna(axis="columns", how="all")


def sweep_summary(rows: list[SweepRow]) -> str:
    narrow = sweep_table(rows).drop(columns=["dense_perplexity", "top1_agreement"], errors="ignore")
    return narrow.to_string(index=False, float_format="{:.3f}".format)


def render_sweep(rows: list[SweepRow]) -> str:
    largest_size = max(1.0, *(row.headline.size_ratio for row in rows))
    plots = []
    kept = [(row, row.headline.kept) for row in rows if row.headline.kept is not None]
    if kept:
        axes = Axes(PLOT_HEIGHT, largest_size, y_max=1.0)
        plots.append(_plot("Share of the dense model's right answers kept", axes, kept))
    divergences = [(row, row.headline.kl_divergence) for row in rows]
    axes = Axes(PLOT_HEIGHT, largest_size, y_max=axis_top([kl for _, kl in divergences]))
    plots.append(_plot("KL divergence (lower is better)", axes, divergences))
    return render_template("sweep.html", title="A sweep", rows=rows, plots=plots)


def _plot(title: str, axes: Axes, values: list[tuple[SweepRow, float]]) -> SweepPlot:
    return SweepPlot(title, axes, [(row, axes.point(row.headline.size_ratio, value)) for row, value in values])
