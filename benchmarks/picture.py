"""The README's picture: perplexity against size, and against speed."""

from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {True: "#2563a8", False: "#c2570c"}


class Point(NamedTuple):
    name: str
    ours: bool
    perplexity: float
    size: float
    speed: float


def draw(points: list[Point], path: Path) -> None:
    figure = Figure((11, 4.6), layout="constrained")
    titles = {"size": "File size, as a share of the source", "speed": "Tokens a second, with 2 threads"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for ours, label in ((True, "Tensorbit"), (False, "llama.cpp")):
            own = [point for point in points if point.ours == ours]
            axes.scatter([getattr(x, key) for x in own], [x.perplexity for x in own], c=COLOURS[ours], label=label)
        for point in points:
            place = getattr(point, key), point.perplexity
            axes.annotate(point.name, place, (6, -3), textcoords="offset points", color=COLOURS[point.ours], size=9)
        axes.set(xlabel=title)
        axes.margins(x=0.2)
        axes.grid(alpha=0.25)
    figure.axes[0].set(ylabel="Perplexity on WikiText (lower is better)")
    figure.axes[0].legend(loc="center right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorbit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
