"""Render a run's report as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from typing import NamedTuple

from tensorbit.evaluate.verdict import MEANINGS
from tensorbit.planning.form import Form
from tensorbit.provenance import LayerResult
from tensorbit.report.comparison import comparison_view
from tensorbit.report.evidence import AnswerRow, Measure, answer_rows
from tensorbit.report.findings import Findings, JobCost, recipe_settings
from tensorbit.report.naming import recipe_name
from tensorbit.report.rendering import Axes, Point, axis_top, render_template
from tensorbit.report.weights import form_name
from tensorbit.targets import TARGETS

SAMPLE_ANSWERS = 6  # shown before the reader unfolds the rest
CURVE_HEIGHT = 160


class MeasureBars(NamedTuple):
    measure: Measure
    dense_width: float  # in percent
    pruned_width: float


class JobBar(NamedTuple):
    job: JobCost
    width: float  # in percent


class LossCurve(NamedTuple):
    loss_name: str
    text_name: str
    axes: Axes
    points: list[Point]


class HeatCell(NamedTuple):
    error: float | None  # None if the layer is unchanged
    heat: float  # its share of the worst error

    @property
    def background(self) -> str:
        return f"hsl(14 80% {round(98 - 60 * self.heat, 0)}%)"

    @property
    def color(self) -> str:
        return "#fff" if self.heat > 0.8 else "#000"


class FormCell(NamedTuple):
    """The forms of one layer of a block, or of all its experts."""

    forms: list[Form]

    @property
    def bits(self) -> str:
        """It is a dash for the source's type."""
        widths = sorted({form.bits for form in self.forms if form.number_format})
        return "/".join(map(str, widths)) or "-"

    @property
    def is_pruned(self) -> bool:
        return any(form.pattern for form in self.forms)

    @property
    def title(self) -> str:
        return "; ".join(sorted({form_name(form) for form in self.forms}))

    @property
    def background(self) -> str:
        """Fewer bits are darker."""
        narrowest = min(form.bits for form in self.forms)
        return f"hsl(212 65% {min(96, 44 + 6 * narrowest)}%)"


class LayerGrid(NamedTuple):
    """Each cell holds a layer of a block, or all its experts. It is empty where a block has no such layer."""

    blocks: list[int]
    rows: dict[str, list[list[LayerResult]]]


class LayerNote(NamedTuple):
    layer: str
    blocks: list[int]
    note: str


def render_page(findings: Findings) -> str:
    provenance = findings.provenance
    assessment = findings.assessment
    answers = answer_rows(assessment)
    grid = _layer_grid(findings.layers)
    plan = findings.plan
    return render_template(
        "report.html",
        title=f"{provenance.source.name} at {findings.weights.brief}",
        recipe=recipe_name(provenance.recipe),
        model_label="Pruned" if findings.pruned_share else "Compressed",
        findings=findings,
        target=TARGETS[provenance.recipe.target],
        comparison=comparison_view(findings.contenders()) if findings.peers else None,
        assessment=assessment,
        strategy=findings.headline().strategy,
        meaning=MEANINGS[assessment.verdict],
        advice=findings.advice(),
        measures=[_measure_bars(measure) for measure in findings.measures()],
        answers=answers,
        sample_answers=_evenly_spaced(answers),
        curve=_loss_curve(findings),
        blocks=grid.blocks,
        form_map=_form_map(grid, findings),
        tables={name: form_name(plan.tensors[name]) for name in plan.tables if name not in provenance.tied},
        heat_map=_heat_map(grid, worst=_worst_error(findings.layers) or 1),
        notes=_layer_notes(findings.layers),
        jobs=_job_bars(findings.jobs),
        settings=recipe_settings(provenance),
    )


def _bar_width(value: float, longest: float) -> float:
    return round(100 * value / longest, 1)


def _measure_bars(measure: Measure) -> MeasureBars:
    longest = max(measure.dense, measure.pruned, 1e-9)  # both may be 0
    return MeasureBars(measure, _bar_width(measure.dense, longest), _bar_width(measure.pruned, longest))


def _job_bars(jobs: list[JobCost]) -> list[JobBar]:
    longest = max((job.seconds for job in jobs), default=0)
    return [JobBar(job, _bar_width(job.seconds, longest)) for job in jobs]


def _evenly_spaced(answers: list[AnswerRow]) -> list[AnswerRow]:
    stride = max(1, len(answers) // SAMPLE_ANSWERS)
    return answers[::stride][:SAMPLE_ANSWERS]


def _loss_curve(findings: Findings) -> LossCurve | None:
    distillation = findings.provenance.distillation
    if not distillation:
        return None
    finite = [(tokens, loss) for tokens, loss in distillation.curve if loss is not None]
    total_tokens, _ = distillation.curve[-1]
    axes = Axes(CURVE_HEIGHT, x_max=total_tokens, y_max=axis_top([loss for _, loss in finite]))
    return LossCurve(
        loss_name="KL" if findings.assessment.quality.is_language_model else "Loss",
        text_name=distillation.text.name,
        axes=axes,
        points=[axes.point(tokens, loss) for tokens, loss in finite],
    )


def _layer_grid(layers: list[LayerResult]) -> LayerGrid:
    grouped: dict[str, dict[int, list[LayerResult]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        name = ".".join("*" if part.isdigit() else part for part in layer.layer.split("."))
        grouped[name][layer.block].append(layer)
    blocks = sorted({layer.block for layer in layers})
    return LayerGrid(blocks, {name: [by_block[block] for block in blocks] for name, by_block in grouped.items()})


def _form_map(grid: LayerGrid, findings: Findings) -> dict[str, list[FormCell]]:
    return {name: [FormCell(list(map(findings.form, cell))) for cell in row] for name, row in grid.rows.items()}


def _heat_map(grid: LayerGrid, worst: float) -> dict[str, list[HeatCell | None]]:
    """A cell of experts shows their worst error."""
    return {name: [_heat_cell(cell, worst) for cell in row] for name, row in grid.rows.items()}


def _heat_cell(layers: list[LayerResult], worst: float) -> HeatCell | None:
    if not layers:
        return None
    error = _worst_error(layers)
    return HeatCell(error, heat=(error or 0) / worst)


def _worst_error(layers: list[LayerResult]) -> float | None:
    return max((layer.error for layer in layers if layer.error is not None), default=None)


def _layer_notes(layers: list[LayerResult]) -> list[LayerNote]:
    """Gather the blocks in which a layer has the same note."""
    grouped: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        if layer.note:
            grouped[layer.note][layer.layer].append(layer.block)
    return [LayerNote(name, blocks, note) for note, by_layer in grouped.items() for name, blocks in by_layer.items()]
