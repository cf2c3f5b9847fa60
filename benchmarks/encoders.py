"""Measure encoders, calibrated on WikiText's validation text and scored on its test text."""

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
E5 = "intfloat/e5-small-v2"
SEARCH_ROWS = f"{E5} sparsity=none bits=8", f"{E5} bits=8"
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


def _write_pairs(text: Path, output: Path) -> None:
    """A paragraph's first sentence is the query, and its next two are the passage. They have E5's prefixes."""
    records = []
    for line in text.read_text("utf-8").splitlines():
        first, *rest = line.strip().split(" . ")
        if len(rest) >= 2 and 6 <= len(first.split()) <= 25:
            records.append({"query": f"query: {first}", "passage": f"passage: {' . '.join(rest[:2])}"})
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def _search_rows(rows: list[str], texts: corpus.Texts, threads: int) -> Iterator[list[str]]:
    files = {"calibration": RESULTS / "validation-pairs.jsonl", "evaluation": RESULTS / "test-pairs.jsonl"}
    _write_pairs(texts.calibration, files["calibration"])
    _write_pairs(texts.wiki, files["evaluation"])
    for row in rows:
        model, *recipe = row.split()
        settings = files | dict(setting.split("=") for setting in recipe)
        workflow(RESULTS, "report", threads, model=model_folder(model), **settings)
        quality = Quality.read(planned(RESULTS, "evaluate")[0] / "quality.json")
        found, timed = quality.retrieval, quality.latency
        cells = [f"{x.compressed:.3f} ({x.dense:.3f})" for x in (found.recall_at_1, found.mrr)]
        cells += [f"{x.compressed:.1f} ({x.dense:.1f})" for x in (timed.alone, timed.in_batch)]
        yield [Path(model).name, " ".join(recipe), *cells]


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
    parser.add_argument("--rows", nargs="*", default=ROWS, help="each is a model, and then any settings")
    parser.add_argument("--search-rows", nargs="*", default=SEARCH_ROWS, help="the same, judged on searches")
    options = parser.parse_args()
    texts = corpus.Texts.find(options.data)
    print(machine(options.threads))
    heading = "Model", "Recipe", "Recall at 1 (original)", "MRR", "ms for one text", "ms for each of 16"
    print_table(heading, _search_rows(options.search_rows, texts, options.threads))
    print_table(
        ("Model", "Recipe", *MEASURES, "Pruning, s", "Distilling, s"), _rows(options.rows, texts, options.threads)
    )


if __name__ == "__main__":
    main()
