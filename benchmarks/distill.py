"""Quality by tokens of distillation, and its speed beside a plain transformers loop."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, model_folder, planned, print_table, probe, workflow
from tensorbit.stages.training import SPEED_FILE, TRAINING_FOLDER, TrainingSpeed

ROWS = (
    "distill_tokens=32k",
    "distill_tokens=256k",
    "distill_tokens=256k bits=4",
    "distill_tokens=256k strategy=BlockOBS",
    "distill_tokens=1M",
    "distill_tokens=1M strategy=BlockOBS",
)
RESULTS = WORK / "distill"


def _rows(recipes: list[str], model: Path, texts: corpus.Texts, threads: int) -> Iterator[list[str]]:
    for recipe in recipes:
        settings = texts.settings() | dict(word.split("=") for word in recipe.split())
        workflow(RESULTS, "verify_distilled", threads, model=model, **settings)
        (folder,) = planned(RESULTS, "distill")
        speed = TrainingSpeed.read(folder / TRAINING_FOLDER / SPEED_FILE)
        tokens_per_second = f"{speed.tokens / speed.seconds:.0f}"
        checkpoint_share = f"{speed.checkpoint_seconds / speed.seconds:.1%}"
        yield [f"`{recipe}`", *texts.score(folder / "model.tbm"), tokens_per_second, checkpoint_share]


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each is settings, such as 'distill_tokens=64k bits=8'")
    options = parser.parse_args()
    texts = corpus.Texts.find(options.data)
    model = model_folder(options.model)
    threads = options.threads
    print(f"{model.name}; {machine(threads)}")
    print_table(("Recipe", "Wiki", "Docs", "Tokens/s", "Checkpoints"), _rows(options.rows, model, texts, threads))
    speed, plain_speed = probe("training", threads, model, planned(RESULTS, "distill")[0] / "one-shot.tbm")
    row = (f"{speed:.0f}", f"{plain_speed:.0f}", f"{speed / plain_speed:.2f}")
    print_table(("Tokens/s", "A plain loop's", "Ratio"), [row])


if __name__ == "__main__":
    main()
