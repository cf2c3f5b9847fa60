"""A quarter of the prunable weights left dense: by `keep_dense`, at random, or the first and last blocks."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, model_folder, planned, print_table, workflow

SHARE = 0.25
Layers = list[dict[str, Any]]


def _fill(layers: Layers) -> str:
    """`ignore` for the layers, in the order given, that fit the budget."""
    budget, names = SHARE * sum(layer["weights"] for layer in layers), []
    for layer in layers:
        if layer["weights"] <= budget:
            budget -= layer["weights"]
            names += layer["tensors"]
    return ",".join(names)


def _rows(model: Path, texts: corpus.Texts, threads: int, draws: int) -> Iterator[list[Any]]:
    results = WORK / "budget"

    def run(label: str, **settings: Any) -> tuple[list[Any], Layers]:
        workflow(results, "merge", threads, model=model, **texts.settings(), **settings)
        folder = planned(results, "merge")[0]
        layers = json.loads((folder / "layers.json").read_text())
        dense = sum(x["weights"] for x in layers if not x["pruned"]) / sum(x["weights"] for x in layers)
        return [label, f"{dense:.1%}", *texts.score(folder / "model.tbm")], layers

    row, layers = run(f"`keep_dense: {SHARE}`", keep_dense=SHARE)
    yield row
    last = layers[-1]["block"]
    outermost = sorted(layers, key=lambda layer: min(layer["block"], last - layer["block"]))
    yield run("First and last blocks", ignore=_fill(outermost))[0]
    for seed in range(draws):
        yield run(f"Random layers, seed {seed}", ignore=_fill(random.Random(seed).sample(layers, len(layers))))[0]


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--draws", type=int, default=1, help="how many random choices to try")
    options = parser.parse_args()
    texts, model = corpus.Texts.find(options.data), model_folder(options.model)
    print(f"{model.name}, Iterative; {machine(options.threads)}")
    print_table(("Left dense", "Share", "Wiki", "Docs"), _rows(model, texts, options.threads, options.draws))


if __name__ == "__main__":
    main()
