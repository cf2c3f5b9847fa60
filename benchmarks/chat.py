"""Whether a chat model still answers, by recipe. Tune on --probes benchmarks/tuning.tsv, never on the shipped ones."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.common import WORK, machine, model_folder, planned, print_table, receipts, workflow

ROWS = ("sparsity=2:4", "sparsity=6:8", "method=magnitude")
COUNTS = ("Right", "Turns", "Loops")


def _rows(recipes: list[str], model: Path, probes: str, threads: int) -> Iterator[list[str]]:
    results = WORK / "chat"
    for recipe in recipes:
        workflow(results, "report", threads, model=model, probes=probes, **dict(x.split("=") for x in recipe.split()))
        (report,) = planned(results, "report")
        found = json.loads((report / "headline.json").read_text())
        table = pd.read_csv(report / "quality.tsv", sep="\t", index_col="measure")
        counts = table[table.index.str.match(f"({'|'.join(COUNTS)}).*, of ")].astype(int)
        if recipe == recipes[0]:
            yield ["Dense", "", *counts["dense"], *[""] * 5]
        seconds = pd.read_csv(report / "stages.tsv", sep="\t")["seconds"].sum()
        probing = sum(receipt["seconds"] for receipt in receipts(results, "answer"))
        measured = f"{found['kl_divergence']:.2f}", found["verdict"], f"{found['size_ratio']:.2f}"
        yield [f"`{recipe}`", f"{found['kept']:.0%}", *counts["pruned"], *measured, f"{seconds:.0f}", f"{probing:.0f}"]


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
