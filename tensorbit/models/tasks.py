"""What a model is for, from its config and the names of its files. The Snakefile reads this, so it imports no torch."""

from collections.abc import Collection
from typing import Any

LANGUAGE, IMAGES, SEQUENCES, TOKENS, EMBEDDINGS, SCORES = (
    "language",
    "images",
    "sequences",
    "tokens",
    "embeddings",
    "scores",
)
ENCODERS = SEQUENCES, TOKENS, EMBEDDINGS, SCORES  # whose samples are whole documents
PADDING = -1


def task_of(config: dict[str, Any], files: Collection[str]) -> str:
    match config.get("architectures"):
        case [str(name), *_]:
            pass
        case _:
            name = ""
    if "ForImageClassification" in name or (not name and "preprocessor_config.json" in files):
        return IMAGES
    if name.endswith("ForTokenClassification"):
        return TOKENS
    if name.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        return SCORES if (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1 else SEQUENCES
    bare = name.endswith("Model") and not name.endswith(("LMHeadModel", "DoubleHeadsModel"))
    return EMBEDDINGS if bare or ("modules.json" in files and name.endswith("ForMaskedLM")) else LANGUAGE
