"""The metadata that shapes no logit: a file's name, licence, base model and recommended sampling."""

from collections.abc import Callable
from pathlib import Path

from gguf import GGUFWriter

from tensorbit.export.gguf.prompts import Prompts
from tensorbit.export.inherited import base_model, inherited_metadata, recommended_sampling
from tensorbit.formats.gguf.likeness import MAKER
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary

LONGEST_TEXT = 200  # bytes. A size is planned before the card is read, so a longer link is left to the card.


def describe_origin(writer: GGUFWriter, store: Store) -> None:
    writer.add_type("model")
    writer.add_name(Prompts(Vocabulary(store)).file_name(model_name(store)))
    writer.add_quantized_by(MAKER)
    metadata = inherited_metadata(store)
    licence = {
        "license": writer.add_license,
        "license_name": writer.add_license_name,
        "license_link": writer.add_license_link,
    }
    for key, add in licence.items():
        value = metadata.get(key)
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
        if text and len(text.encode()) <= LONGEST_TEXT:
            add(text)
    if base := base_model(store):
        owner, _, name = base.rpartition("/")
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, name)
        writer.add_base_model_organization(0, owner)
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{base}")


def model_name(store: Store) -> str:
    return Path(store.source_name).name or store.path.absolute().name.removesuffix(".tbm")


def describe_sampling(writer: GGUFWriter, store: Store) -> None:
    adders: dict[str, Callable[..., None]] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repeat_penalty": writer.add_sampling_penalty_repeat,
    }
    for name, value in recommended_sampling(store).items():
        adders[name](value)
