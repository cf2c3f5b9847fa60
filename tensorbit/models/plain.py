"""A store's weights as transformers itself loads them. No code of ours takes part in running that model."""

from typing import Any

import torch

from tensorbit.dtypes import to_torch
from tensorbit.formats.store import Store
from tensorbit.models.skeleton import model_class


def plain_model(store: Store) -> Any:
    """In fp32, on the CPU."""
    from transformers.utils import logging

    kind, config = model_class(store)
    tensors = {name: to_torch(store.read(name), entry.dtype).contiguous() for name, entry in store.entries.items()}
    logging.disable_progress_bar()
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return kind.from_pretrained(None, config=config, state_dict=tensors, **options).eval().requires_grad_(False)
