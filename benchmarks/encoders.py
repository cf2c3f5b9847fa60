"""Encoders at 2:4, calibrated on WikiText's validation text and scored on 512 sentences of its test text."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, model_folder, planned, print_table, receipts, workflow

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = (
    MINI_LM,
    f"{MINI_LM} distill_tokens=256k",
    SST2,
    f"{SST2} distill_tokens=96k distill_rate=0.0005",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
SHOWN = "cosine", "neighbour_overlap", "top1_agreement", "marked_agreement", "rank_correlation"
RESULTS = WORK / "encoders"


def _sentences(text: Path, path: Path) -> Path:
    """Whole sentences of 8 to 50 words, so that no heading counts."""
    lines = (line for line in text.read_text("utf-8").splitlines() if not line.startswith(" = "))
    found = (f"{part.strip()} ." for line in lines for part in line.split(" . ") if 8 <= len(part.split()) <= 50)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(sentence)}\n" for sentence in found))
    return path


def _rows(rows: list[str], texts: corpus.Texts, threads: int) -> Iterator[list[str]]:
    files = {"calibration": texts.calibration, "evaluation": _sentences(texts.wiki, RESULTS / "test.jsonl")}
    for model, *recipe in map(str.split, rows):
        settings = files | {"evaluation_samples": 512} | dict(word.split("=") for word in recipe)
        workflow(RESULTS, "report", threads, model=model_folder(model), **settings)
        quality = json.loads((planned(RESULTS, "evaluate")[0] / "quality.json").read_text())
        seconds = (sum(x["seconds"] for x in receipts(RESULTS, stage)) for stage in ("prune", "distill"))
        measured = (f"{quality[key]:.3f}" if key in quality else "" for key in SHOWN)
        yield [Path(model).name, " ".join(recipe), *measured, *(f"{x:.0f}" for x in seconds)]


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each is a model, and then any settings")
    options = parser.parse_args()
    print(machine(options.threads))
    rows = _rows(options.rows, corpus.Texts.find(options.data), options.threads)
    print_table(("Model", "Recipe", *SHOWN, "Pruning, s", "Distilling, s"), rows)


if __name__ == "__main__":
    main()
