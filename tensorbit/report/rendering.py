"""What the HTML pages share: the filling of a template, and the geometry of a plot."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorbit.progress import duration, size

GRID_STEPS = 4
HEADROOM = 1.1  # above a plot's highest point


class Point(NamedTuple):
    x: float
    y: float


class Tick(NamedTuple):
    position: int
    value: float


@dataclass(frozen=True)
class Axes:
    """Both axes start at 0. Positions are in SVG's coordinates, where y runs downwards."""

    width: ClassVar[int] = 400
    height: int
    x_max: float
    y_max: float

    def point(self, x: float, y: float) -> Point:
        return Point(round(self.width * x / self.x_max, 1), round(self.height - self.height * y / self.y_max, 1))

    def x_ticks(self) -> list[Tick]:
        spacing = self.width // GRID_STEPS
        return [Tick(spacing * step, self.x_max * step / GRID_STEPS) for step in range(GRID_STEPS + 1)]

    def y_ticks(self) -> list[Tick]:
        spacing = self.height // GRID_STEPS
        return [Tick(self.height - spacing * step, self.y_max * step / GRID_STEPS) for step in range(GRID_STEPS + 1)]


def axis_top(values: list[float]) -> float:
    return HEADROOM * max(values) or 1.0


def render_template(name: str, **values: object) -> str:
    environment = Environment(loader=PackageLoader("tensorbit.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(duration=duration, size=size, number=format, plural=_plural)
    return environment.get_template(name).render(**values)


def _plural(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun
