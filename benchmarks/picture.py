"""The README's picture: perplexity against size, and against speed."""

from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, NullLocator, ScalarFormatter

COLOURS = {True: "#2563a8", False: "#c2570c"}


class Point(NamedTuple):
    name: str
    ours: bool
    perplexity: float
    size: float
    speed: float


def draw(points: list[Point], path: Path) -> None:
    figure = Figure((11, 5.6), layout="constrained")
    titles = {"size": "File size, as a share of the source", "speed": "Tokens a second, with 2 threads"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for ours, label in ((True, "Tensorbit"), (False, "llama.cpp")):
            own = [point for point in points if point.ours == ours]
            axes.scatter([getattr(x, key) for x in own], [x.perplexity for x in own], c=COLOURS[ours], label=label)
        for point in points:
            level = [other for other in points if abs(other.perplexity / point.perplexity - 1) < 0.01]
            left = any(getattr(other, key) > getattr(point, key) for other in level)  # or the two labels would meet
            style = {"textcoords": "offset points", "ha": "right" if left else "left", "color": COLOURS[point.ours]}
            axes.annotate(point.name, (getattr(point, key), point.perplexity), (-6 if left else 6, -3), size=9, **style)
        axes.set(xlabel=title, yscale="log")
        axes.yaxis.set(major_locator=MultipleLocator(5), major_formatter=ScalarFormatter(), minor_locator=NullLocator())
        axes.margins(x=0.25)
        axes.grid(alpha=0.25)
    figure.axes[0].set(ylabel="Perplexity on WikiText (lower is better)")
    figure.axes[0].legend(loc="center right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorbit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
