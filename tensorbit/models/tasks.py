"""What a model is for, from its config and the names of its files. The Snakefile reads this, so it imports no torch."""

from collections.abc import Collection
from typing import Any

LANGUAGE = "language"
IMAGES = "images"
SEQUENCES = "sequences"
TOKENS = "tokens"
EMBEDDINGS = "embeddings"
SCORES = "scores"
ENCODERS = SEQUENCES, TOKENS, EMBEDDINGS, SCORES  # whose samples are whole documents
PADDING = -1


def task_of(config: dict[str, Any], files: Collection[str]) -> str:
    match config.get("architectures"):
        case [str(first), *_]:
            architecture = first
        case _:
            architecture = ""
    if "ForImageClassification" in architecture or (not architecture and "preprocessor_config.json" in files):
        return IMAGES
    if architecture.endswith("ForTokenClassification"):
        return TOKENS
    if architecture.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        label_count = len(labels) if isinstance(labels, dict) else config.get("num_labels")
        return SCORES if label_count == 1 else SEQUENCES
    headless = architecture.endswith("Model") and not architecture.endswith(("LMHeadModel", "DoubleHeadsModel"))
    sentence_transformer = "modules.json" in files and architecture.endswith("ForMaskedLM")
    return EMBEDDINGS if headless or sentence_transformer else LANGUAGE
