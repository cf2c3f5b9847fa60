"""Build a store's architecture with transformers: as a skeleton without weights, or whole as a reference."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorbit.dtypes import to_torch
from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.store import Store
from tensorbit.models import tasks

_GENERATING = "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"
MAPPINGS = {
    tasks.LANGUAGE: _GENERATING,
    tasks.IMAGES: ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", *_GENERATING),
    tasks.SEQUENCES: ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",),
    tasks.SCORES: ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",),
    tasks.TOKENS: ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",),
    tasks.EMBEDDINGS: ("MODEL_MAPPING",),
}


def read_config(settings: dict[str, Any]) -> Any:
    """Build a config through a temporary folder, since transformers decodes and corrects only one that it reads."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def model_class(store: Store) -> tuple[Any, Any]:
    """Return the transformers class that loads a store, and its config."""
    import transformers

    settings = store.json("config.json")
    name = store.path
    kind = str(settings.get("model_type"))
    if settings.get("quantization_config"):
        raise TensorbitError(f"{name} is already quantized. Start from the model before it was quantized.")
    if kind not in transformers.CONFIG_MAPPING:
        cause = "needs its repository's own code, which is never run" if "auto_map" in settings else "is unknown"
        raise TensorbitError(f"The architecture {kind!r} of {name} {cause}. Use one that transformers has.")
    with _building(name):
        config = read_config(settings)
        task = tasks.task_of(settings, store.files)
        architectures = settings.get("architectures")
        if task in tasks.ENCODERS:
            config.use_cache = False  # which a classifier that is built on a decoder would make
        for candidate in _candidates(config, task):
            if task == tasks.EMBEDDINGS:
                suits = _embeds(store, config)
            else:
                # transformers may read a config as another architecture's, and then goes by that.
                suits = not architectures or candidate.__name__ in architectures or config.model_type != kind
            if suits:
                return candidate, config
    listed = ", ".join(map(str, architectures or [kind]))
    raise TensorbitError(
        f"{name} ({listed}) cannot be streamed. Use a causal "
        "language model, a classifier of texts, tokens or images, an embedding model or a reranker."
    )


def _candidates(config: Any, task: str) -> Iterator[type]:
    """Yield the classes that transformers has for a config and a task."""
    import transformers

    if config.is_encoder_decoder:
        return
    for mapping in MAPPINGS[task]:
        classes = getattr(transformers, mapping).get(type(config), ())
        if isinstance(classes, tuple):
            yield from classes
        else:
            yield classes


def _embeds(store: Store, config: Any) -> bool:
    """Return whether a model without a head is meant to embed. One that is no text encoder has only lost its head."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return "modules.json" in store.files or type(config) in MODEL_FOR_MASKED_LM_MAPPING


@contextmanager
def _building(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TensorbitError(f"transformers cannot build {name} from its config.json: {first_line(error)}") from error


def build_skeleton(store: Store) -> Any:
    """Build the transformers model for a store's config: parameters on the meta device, buffers real."""
    kind, config = model_class(store)
    # A whole build on the meta device would leave computed buffers, such as rotary frequencies, empty.
    with _building(store.path), nn.modules.module.register_module_parameter_registration_hook(_to_meta):
        model = kind._from_config(config, dtype=torch.float32, experts_implementation="eager")
    if model is model.base_model and getattr(model, "pooler", None) is not None:
        model.pooler = None  # an embedding does not use it, so checkpoints may lack it
    return _ready(model, store)


def _ready(model: Any, store: Store) -> Any:
    takes_whole_texts = tasks.task_of(store.json("config.json"), store.files) in (tasks.SEQUENCES, tasks.SCORES)
    if takes_whole_texts and getattr(model.config.get_text_config(), "pad_token_id", None) is None:
        _pad_with_no_token(model)
    return model.eval().requires_grad_(False)


def _pad_with_no_token(model: Any) -> None:
    """A classifier on a decoder finds a text's end by its padding token, and takes no batch if it has none.

    Any real token could end a text, so it gets a number that is none, and which its embedding never sees.
    """

    def mark_padding(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        marked = kwargs["input_ids"].masked_fill(kwargs["attention_mask"] == 0, tasks.PADDING)
        return args, kwargs | {"input_ids": marked}

    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tasks.PADDING
    model.register_forward_pre_hook(mark_padding, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(lambda _table, args: args[0].clamp(min=0))


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def find_towers(model: Any) -> list[str]:
    """Name the parts of a multimodal wrapper that text does not pass through, such as its vision tower."""
    if model.config.get_text_config() is model.config:
        return []
    text = {model.get_decoder(), model.get_output_embeddings()}

    def beside(prefix: str, module: nn.Module) -> Iterator[str]:
        for name, child in module.named_children():
            if text.isdisjoint(child.modules()):
                yield f"{prefix}{name}"
            elif child not in text:
                yield from beside(f"{prefix}{name}.", child)

    return [] if model in text else list(beside("", model))


def find_blocks(model: nn.Module, towers: list[str], name: str) -> tuple[str, nn.ModuleList]:
    """Return the dotted name of the list of modules that holds the most parameters, and that list."""
    in_tower = tuple(f"{tower}." for tower in towers)
    lists = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not path.startswith(in_tower)
    ]
    if not lists:
        raise TensorbitError(f"{name} cannot be streamed: it has no list of blocks. Use a transformer.")
    return max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))


def plain_model(store: Store) -> Any:
    """Load the whole model with plain transformers, in fp32 on the CPU."""
    from transformers.utils import logging

    kind, config = model_class(store)
    tensors = {name: to_torch(store.read(name), entry.dtype).contiguous() for name, entry in store.entries.items()}
    logging.disable_progress_bar()
    model = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, experts_implementation="eager"
    )
    return _ready(model, store)
