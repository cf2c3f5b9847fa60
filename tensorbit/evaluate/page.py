"""Render the report: one page, with no script and nothing to fetch."""

from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tensorbit.evaluate.findings import Findings
from tensorbit.progress import duration, size


def _heat_map(layers: list[dict[str, Any]]) -> dict[str, dict[int, float | None]]:
    """Error by layer and block; None where a layer is dense. A block's experts show their worst."""
    grid: dict[str, dict[int, float | None]] = defaultdict(dict)
    for layer in layers:
        row = grid[".".join("*" if word.isdigit() else word for word in layer["layer"].split("."))]
        errors = [error for error in (row.get(layer["block"]), layer["error"]) if error is not None]
        row[layer["block"]] = max(errors, default=None)
    return grid


def _exceptions(layers: list[dict[str, Any]]) -> dict[str, dict[str, list[int]]]:
    """For each reason, the blocks of each layer that it applies to."""
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        if layer["note"]:
            found[layer["note"]][layer["layer"]].append(layer["block"])
    return found


def render(findings: Findings) -> str:
    environment = Environment(
        loader=PackageLoader("tensorbit.evaluate", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(duration=duration, size=size)
    layers = findings.layers
    return environment.get_template("report.html").render(
        found=findings,
        headline=findings.headline(),
        grid=_heat_map(layers),
        blocks=sorted({layer["block"] for layer in layers}),
        worst=max(layer["error"] or 0 for layer in layers) or 1,
        exceptions=_exceptions(layers),
        pruned_share=sum(x["weights"] for x in layers if x["pruned"]) / sum(x["weights"] for x in layers),
    )
