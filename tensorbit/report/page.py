"""Render the report, and a sweep's: each one page, with no script and nothing to fetch."""

from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tensorbit.evaluate.verdict import MEANINGS
from tensorbit.progress import duration, size
from tensorbit.report.findings import Findings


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


def _template(name: str) -> Template:
    environment = Environment(loader=PackageLoader("tensorbit.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(duration=duration, size=size)
    return environment.get_template(name)


def render_sweep(rows: list[dict[str, Any]]) -> str:
    measures = {
        "kept": "Share of the dense model's right answers kept",
        "kl_divergence": "KL divergence (lower is better)",
    }
    plots = [
        (key, title, 1.0 if key == "kept" else 1.1 * max(row[key] for row in rows) or 1.0)
        for key, title in measures.items()
        if key in rows[0]
    ]
    return _template("sweep.html").render(rows=rows, plots=plots, widest=max(1.0, *(row["size_ratio"] for row in rows)))


def render(findings: Findings) -> str:
    layers = findings.layers
    return _template("report.html").render(
        found=findings,
        assessment=findings.assessment,
        meaning=MEANINGS[findings.assessment.verdict],
        headline=findings.headline(),
        grid=_heat_map(layers),
        blocks=sorted({layer["block"] for layer in layers}),
        worst=max(layer["error"] or 0 for layer in layers) or 1,
        exceptions=_exceptions(layers),
        pruned_share=sum(x["weights"] for x in layers if x["pruned"]) / sum(x["weights"] for x in layers),
    )
