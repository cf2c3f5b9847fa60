"""The README's picture: KL divergence against size."""

from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

COLOURS = {"Tensorbit": "#2563a8", "llama.cpp": "#c2570c"}


class Point(NamedTuple):
    tool: str
    name: str
    megabytes: float
    kl: float


def draw(points: list[Point], title: str, path: Path) -> None:
    figure = Figure((7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for tool, colour in COLOURS.items():
        own = [point for point in points if point.tool == tool]
        axes.scatter([point.megabytes for point in own], [point.kl for point in own], c=colour, label=tool)
        for point in own:
            place = (point.megabytes, point.kl)
            axes.annotate(point.name, place, (6, -3), textcoords="offset points", size=9, color=colour)
    axes.set(title=title, xlabel="File size, MB", ylabel="KL divergence on WikiText (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.3)
    axes.grid(alpha=0.25)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorbit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
