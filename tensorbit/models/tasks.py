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
POOLING = "1_Pooling/config.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"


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
    # A model of sentence-transformers often keeps the name of the class that it was trained from.
    pools = "modules.json" in files and (POOLING in files or architecture.endswith("ForMaskedLM"))
    return EMBEDDINGS if headless or pools else LANGUAGE


def default_prompt(sentence_settings: dict[str, Any]) -> str:
    """What sentence-transformers puts before every text."""
    match sentence_settings:
        case {"default_prompt_name": str(name), "prompts": dict(prompts)}:
            return str(prompts.get(name) or "")
    return ""
