"""The stages that gather results: one recipe's into a report, and those of a sweep into a comparison."""

from collections.abc import Iterator
from pathlib import Path

from tensorbit.artifacts import read_json, write_bytes
from tensorbit.evaluate.advice import forecasts
from tensorbit.evaluate.results import (
    Answers,
    ExportResult,
    Headline,
    PeerResult,
    Quality,
    SmokeResult,
    Sweep,
    SweepMember,
)
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.container import Container
from tensorbit.pipeline.integrity import read_receipt
from tensorbit.pipeline.judging import ReportSettings
from tensorbit.pipeline.making import MERGE
from tensorbit.pipeline.texts import CALIBRATION, EVALUATION, QUESTIONS, joined_role
from tensorbit.planning.forecast import Forecaster
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.measurements import Measurements
from tensorbit.provenance import LayerResult, Provenance, WindowsResult
from tensorbit.report.findings import Findings, JobCost, JudgedPeer
from tensorbit.report.page import render_page
from tensorbit.report.summary import run_summary
from tensorbit.report.sweep import SweepRow, render_sweep, sweep_summary, sweep_table, with_pick
from tensorbit.report.tables import run_tables, write_table
from tensorbit.report.weights import Weights
from tensorbit.stages.context import JobContext

TEXT_USES = (CALIBRATION, joined_role(CALIBRATION), QUESTIONS, EVALUATION, joined_role(EVALUATION))


def report(job: JobContext[ReportSettings]) -> None:
    """One page, its tables, and a summary for the terminal."""
    findings = _findings(job)
    for name, table in run_tables(findings).items():
        write_table(job.output / f"{name}.tsv", table)
    findings.headline().write(job.output / "headline.json")
    write_bytes(job.output / "summary.txt", run_summary(findings).encode())
    write_bytes(job.output / "report.html", render_page(findings).encode())


def _findings(job: JobContext[ReportSettings]) -> Findings:
    model_file = job.input("model", "model.tbm")
    container = Container(model_file)
    provenance = Provenance.model_validate(container.provenance)
    quality = Quality.read(job.input("evaluate", "quality.json"))
    assessment = Assessment(
        quality=quality,
        dense_answers=_read_answers(job, "dense answers", quality),
        compressed_answers=_read_answers(job, "answers", quality),
        recipe=provenance.recipe,
        max_kl=job.settings.max_kl,
        min_kept=job.settings.min_kept,
    )
    merged = "start" if job.has("start") else "model"  # a distilled model starts from the merged one
    uses = [use for use in TEXT_USES if job.has(use)]
    layers = [LayerResult.model_validate(row) for row in read_json(job.input(merged, "layers.json"))]
    exported = ExportResult.read(job.input("export", "export.json")) if job.has("export") else None
    inventory = Inventory.read(job.input("check", "inventory.json"))
    return Findings(
        model_folder=job.request.job.needs["model"],
        provenance=provenance,
        plan=job.plan(),
        file_bytes=exported.file_bytes if exported else model_file.stat().st_size,
        export_notes=exported.notes if exported else [],
        weights=Weights.of(container.entries.values(), block_weights=sum(layer.weights for layer in layers)),
        assessment=assessment,
        forecasts=forecasts(assessment, _forecaster(job, inventory, provenance, quality)),
        smoke=SmokeResult.read(job.input("smoke", "smoke.json")),
        layers=layers,
        texts={use: WindowsResult.read(job.input(use, "windows.json")) for use in uses},
        jobs=list(_job_costs(job)),
        weight_count=inventory.weight_count,
        peers=list(_peers(job, assessment.dense_answers)),
    )


def _peers(job: JobContext, dense_answers: Answers) -> Iterator[JudgedPeer]:
    for index, folder in enumerate(job.inputs("peer")):
        peer = PeerResult.read(folder / "peer.json")
        quality = Quality.read(folder / "quality.json")
        answers = _read_answers(job, f"peer's answers {index}", quality)
        yield JudgedPeer(peer.name, peer.file_bytes, Assessment(quality, dense_answers, answers, recipe=None))


def _forecaster(job: JobContext, inventory: Inventory, provenance: Provenance, quality: Quality) -> Forecaster | None:
    measurements = None
    if job.has("measurements"):
        measurements = Measurements.read(job.input("measurements", "measurements.json"))
    return Forecaster.of(inventory, provenance, job.plan(), quality.kl_divergence, measurements)


def _read_answers(job: JobContext, role: str, quality: Quality) -> Answers:
    if job.has(role):
        return Answers.read(job.input(role, "answers.json"))
    return Answers(skipped="`probes` is none" if quality.is_language_model else "the model writes no text")


def _job_costs(job: JobContext) -> Iterator[JobCost]:
    for folder in job.request.ancestors:
        if receipt := read_receipt(job.results, folder):
            # A job's folder is its name and its key, as in prune-1-ff72f53b5aa8. Merge's is named for the recipe.
            name = MERGE.name if receipt.stage == MERGE.name else Path(folder).name.rsplit("-", 1)[0]
            yield JobCost(name, receipt.seconds, receipt.peak_bytes)


def compare(job: JobContext) -> None:
    """One table and one page for all the recipes of a sweep."""
    rows = []
    members = []
    for report_folder in job.inputs("report"):
        headline = Headline.read(report_folder / "headline.json")
        recipe_folder = report_folder.parent
        rows.append(SweepRow(headline, recipe_folder.name))
        model_folder = headline.model_folder.partition("/")[2]
        members.append(SweepMember(model=model_folder, report=f"{recipe_folder.name}/{report_folder.name}"))
    rows = with_pick(rows)
    Sweep(members=members).write(job.output / "sweep.json")
    write_bytes(job.output / "summary.txt", sweep_summary(rows).encode())
    write_table(job.output / "comparison.tsv", sweep_table(rows))
    write_bytes(job.output / "comparison.html", render_sweep(rows).encode())
