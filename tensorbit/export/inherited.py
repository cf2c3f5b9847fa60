"""What a published model takes over from its source: the licence, the name of its base, and how to sample."""

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from tensorbit.formats.checkpoint import CARD
from tensorbit.formats.store import Store

INHERITED_KEYS = "license", "license_name", "license_link", "language", "pipeline_tag"
EMPTY: tuple[object, ...] = "", "~", "null", [], {}
# The keys of generation_config.json, each with its name in Ollama.
SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


def card_header(card: bytes) -> dict[str, object]:
    """A model card's YAML header, if it has a sound one."""
    try:
        header = REGEX_YAML_BLOCK.search(card.decode("utf-8-sig"))
        metadata = yaml.load(header[2], yaml.BaseLoader) if header else None  # all is text, so Norwegian stays `no`
    except (UnicodeError, yaml.YAMLError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def inherited_metadata(store: Store) -> dict[str, object]:
    """The licence and the like, from the source's card."""
    header = card_header(store.files[CARD]()) if CARD in store.files else {}
    return {key: value for key, value in header.items() if key in INHERITED_KEYS and value not in EMPTY}


def base_model(store: Store) -> str | None:
    """The source's id, if it is on the Hub."""
    match store.provenance:
        case {"source": {"name": str(name), "revision": str()}}:
            return name
    return None


def recommended_sampling(store: Store) -> dict[str, float]:
    """By Ollama's names."""
    config = store.json("generation_config.json")
    sampling = {}
    for key, name in SAMPLING.items():
        value = config.get(key)
        if isinstance(value, int | float) and 0 <= value < 1 << 31:
            sampling[name] = int(value) if name == "top_k" else float(value)
    return sampling
