"""Lay several files out as one table and one plot of KL divergence against size. The pages and the card share them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorbit.evaluate.results import Contender, Headline
from tensorbit.evaluate.standing import Estimate, Statement, kinds_of, mean_of, statements
from tensorbit.progress import printable
from tensorbit.report.rendering import Point, Tick, render_template

MB = 1e6
LEAST_KL = 1e-4  # on the logarithmic axis
MARGIN = 0.12  # of an axis, beyond its outermost points
MOST_TICKS = 6
# The main panel lies on the left, and those of the kinds of text fill a grid beside it.
MAIN_SIZE = Point(400, 300)
KIND_SIZE = Point(130, 120)
GAP = Point(52, 60)
KIND_ROWS = 2


class Mark(NamedTuple):
    contender: Contender
    number: int  # its row in the table
    point: Point
    error_bar: tuple[float, float]  # its ends' heights


class Panel(NamedTuple):
    title: str
    corner: Point
    size: Point
    marks: list[Mark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class ComparisonView(NamedTuple):
    header: list[str]
    rows: list[list[str]]  # each starts with its number and its file's name
    statements: list[Statement]
    plot: str  # an SVG picture


def all_contenders(headlines: Sequence[Headline]) -> list[Contender]:
    """Each recipe's own file, and each peer once."""
    contenders = [contender for headline in headlines for contender in headline.contenders]
    return [contender for index, contender in enumerate(contenders) if contender not in contenders[:index]]


def comparison_view(contenders: Sequence[Contender]) -> ComparisonView:
    by_size = sorted(contenders, key=lambda one: one.file_bytes)
    kinds = kinds_of(by_size[0])
    has_answers = any(one.kept is not None for one in by_size)
    header = ["", "File", "By", "MB", "Bits a weight", "KL", *kinds, *["Answers kept"] * has_answers, "Verdict"]
    rows = [list(_cells(number, one, kinds, has_answers)) for number, one in enumerate(by_size, 1)]
    panels = list(_panels(by_size, kinds))
    width = max(panel.corner.x + panel.size.x for panel in panels)
    plot = render_template("comparison.svg", panels=panels, width=width, height=MAIN_SIZE.y)
    return ComparisonView(header, rows, statements(by_size), plot)


def _cells(number: int, contender: Contender, kinds: list[str], has_answers: bool) -> Iterator[str]:
    yield from (str(number), printable(contender.name), "Tensorbit" if contender.is_ours else "peer")
    yield f"{contender.file_bytes / MB:.{1 if contender.file_bytes > 10 * MB else 3}f}"
    yield f"{contender.bits_per_weight:.2f}"
    for kind in (None, *kinds):
        mean, error = _estimate(contender, kind)
        digits = 4 if mean < 0.01 else 3
        yield f"{mean:.{digits}f}" if error is None else f"{mean:.{digits}f} ±{error:.{digits}f}"
    if has_answers:
        yield "" if contender.kept is None else f"{contender.kept:.1%}"
    yield contender.verdict


def _estimate(contender: Contender, kind: str | None) -> Estimate:
    return mean_of(contender.stretches, kind) if kind else Estimate(contender.kl_divergence, contender.kl_error)


def _panels(contenders: list[Contender], kinds: list[str]) -> Iterator[Panel]:
    yield _panel(contenders, None, Point(0, 0), MAIN_SIZE)
    for index, kind in enumerate(kinds):
        column, row = divmod(index, KIND_ROWS)
        corner = Point(MAIN_SIZE.x + GAP.x + column * (KIND_SIZE.x + GAP.x), row * (KIND_SIZE.y + GAP.y))
        yield _panel(contenders, kind, corner, KIND_SIZE)


class _Scale(NamedTuple):
    """From values to positions on an axis of some length."""

    low: float
    high: float
    length: float

    @classmethod
    def around(cls, values: list[float], length: float, least_span: float) -> "_Scale":
        margin = MARGIN * max(max(values) - min(values), least_span)
        return cls(min(values) - margin, max(values) + margin, length)

    def position(self, value: float) -> float:
        return round(self.length * (min(max(value, self.low), self.high) - self.low) / (self.high - self.low), 1)


def _height(kl: float) -> float:
    """It falls as the KL divergence grows, since SVG's coordinates run downwards."""
    return -math.log10(max(kl, LEAST_KL))


def _panel(contenders: list[Contender], kind: str | None, corner: Point, size: Point) -> Panel:
    estimates = {number: _estimate(one, kind) for number, one in enumerate(contenders, 1)}
    estimates = {number: estimate for number, estimate in estimates.items() if math.isfinite(estimate.mean)}
    across = _Scale.around([one.bits_per_weight for one in contenders], size.x, least_span=4)
    down = _Scale.around([_height(mean) for mean, _ in estimates.values()] or [0], size.y, least_span=2)
    marks = []
    for number, (mean, error) in estimates.items():
        contender = contenders[number - 1]
        point = Point(across.position(contender.bits_per_weight), down.position(_height(mean)))
        top, bottom = (down.position(_height(mean + sign * (error or 0))) for sign in (1, -1))
        marks.append(Mark(contender, number, point, (top, bottom)))
    halves = [step / 2 for step in range(math.ceil(2 * across.low), math.floor(2 * across.high) + 1)]
    round_kls = [digit * 10.0**power for power in range(-4, 3) for digit in (1, 2, 5)]
    shown_kls = [kl for kl in round_kls if down.low <= _height(kl) <= down.high]
    return Panel(
        title=kind or "All of the text",
        corner=corner,
        size=size,
        marks=marks,
        x_ticks=[Tick(round(across.position(bits)), bits) for bits in _thinned(halves)],
        y_ticks=[Tick(round(down.position(_height(kl))), kl) for kl in _thinned(shown_kls)],
    )


def _thinned(values: list[float]) -> list[float]:
    return values[:: 1 + len(values) // (MOST_TICKS + 1)]
