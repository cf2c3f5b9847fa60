"""Measure how well a chat model still answers, for each recipe.

Tune on --probes benchmarks/tuning.tsv, never on the shipped probes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.common import WORK, machine, model_folder, planned, print_table, receipts, workflow
from tensorbit.evaluate.results import Headline

ROWS = ("sparsity=2:4", "sparsity=6:8", "method=magnitude")
COUNTED = r"(Right|Turns|Loops).*, of "  # the rows of quality.tsv that count answers


def _rows(recipes: list[str], model: Path, probes: str, threads: int) -> Iterator[list[str]]:
    results = WORK / "chat"
    for recipe in recipes:
        settings = dict(setting.split("=") for setting in recipe.split())
        workflow(results, "report", threads, model=model, probes=probes, **settings)
        (report,) = planned(results, "report")
        headline = Headline.read(report / "headline.json")
        quality = pd.read_csv(report / "quality.tsv", sep="\t", index_col="measure")
        counts = quality[quality.index.str.match(COUNTED)].astype(int)
        if recipe == recipes[0]:
            yield ["Dense", "", *counts["dense"], "", "", "", "", ""]
        seconds = pd.read_csv(report / "stages.tsv", sep="\t")["seconds"].sum()
        probe_seconds = sum(receipt["seconds"] for receipt in receipts(results, "answer"))
        yield [
            f"`{recipe}`",
            f"{headline.kept:.0%}",
            *counts["pruned"],
            f"{headline.kl_divergence:.2f}",
            headline.verdict,
            f"{headline.size_ratio:.2f}",
            f"{seconds:.0f}",
            f"{probe_seconds:.0f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each is settings, such as 'sparsity=4:8 damping=0.5'")
    parser.add_argument("--probes", default="shipped")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    model = model_folder(options.model)
    print(f"{model.name}; {machine(options.threads)}")
    heading = "Recipe", "Kept", "Right", "Ended", "Loops", "KL", "Verdict", "Size", "Seconds", "Of them, probes"
    print_table(heading, _rows(options.rows, model, options.probes, options.threads))


if __name__ == "__main__":
    main()
