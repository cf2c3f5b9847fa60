"""Gather a recipe's results into one page, its tables and a summary for the terminal."""

from pathlib import Path

from tensorbit.artifacts import write_bytes, write_json
from tensorbit.evaluate.findings import Findings
from tensorbit.evaluate.page import render
from tensorbit.evaluate.tables import write_table
from tensorbit.formats.container import Container
from tensorbit.pipeline.jobs import read_receipt
from tensorbit.pipeline.task import Task


def run(task: Task) -> list[Path]:
    model = Container(task.input("model") / "model.tbm")
    findings = Findings(
        provenance=model.provenance,
        size=model.path.stat().st_size,
        quality=task.record("evaluate", "quality.json"),
        smoke=task.record("smoke", "smoke.json"),
        layers=task.record("model", "layers.json"),
        texts={
            role: task.record(role, "windows.json") for role in ("calibration", "evaluation") if role in task.job.needs
        },
        receipts={folder: read_receipt(task.results, folder) for folder in task.job.place["timed"]},
    )
    files = [write_table(task.out / f"{name}.tsv", table) for name, table in findings.tables().items()]
    write_json(task.out / "headline.json", findings.headline())
    write_bytes(task.out / "summary.txt", findings.summary().encode())
    write_bytes(task.out / "report.html", render(findings).encode())
    return [*files, *(task.out / name for name in ("headline.json", "summary.txt", "report.html"))]
