"""Measure encoders at 2:4, calibrated on WikiText's validation text and scored on 512 sentences of its test text."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, model_folder, planned, print_table, receipts, workflow
from tensorbit.evaluate.results import Quality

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
MEASURES = "cosine", "neighbour_overlap", "top1_agreement", "marked_agreement", "rank_correlation"
RESULTS = WORK / "encoders"


def _write_sentences(text: Path, output: Path) -> None:
    """Keep whole sentences of 8 to 50 words, and no headings, as JSON lines."""
    sentences = []
    for line in text.read_text("utf-8").splitlines():
        if not line.startswith(" = "):
            sentences += [f"{part.strip()} ." for part in line.split(" . ") if 8 <= len(part.split()) <= 50]
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(f"{json.dumps(sentence)}\n" for sentence in sentences))


def _seconds(stage: str) -> str:
    total = sum(receipt["seconds"] for receipt in receipts(RESULTS, stage))
    return f"{total:.0f}"


def _rows(rows: list[str], texts: corpus.Texts, threads: int) -> Iterator[list[str]]:
    sentences = RESULTS / "test.jsonl"
    _write_sentences(texts.wiki, sentences)
    defaults = {"calibration": texts.calibration, "evaluation": sentences, "evaluation_samples": 512}
    for row in rows:
        model, *recipe = row.split()
        settings = defaults | dict(setting.split("=") for setting in recipe)
        workflow(RESULTS, "report", threads, model=model_folder(model), **settings)
        quality = Quality.read(planned(RESULTS, "evaluate")[0] / "quality.json")
        values = [getattr(quality, measure) for measure in MEASURES]
        cells = ["" if value is None else f"{value:.3f}" for value in values]
        yield [Path(model).name, " ".join(recipe), *cells, _seconds("prune"), _seconds("distill")]


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each is a model, and then any settings")
    options = parser.parse_args()
    print(machine(options.threads))
    rows = _rows(options.rows, corpus.Texts.find(options.data), options.threads)
    print_table(("Model", "Recipe", *MEASURES, "Pruning, s", "Distilling, s"), rows)


if __name__ == "__main__":
    main()
