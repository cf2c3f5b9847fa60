"""One vector for a text, as its sentence-transformers files say. Without them, it is the mean of its tokens."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.models.sentence_modules import Module, load_module
from tensorbit.models.tasks import POOLING, SENTENCE_SETTINGS, default_prompt
from tensorbit.models.vocabulary import Vocabulary


# Each of these takes states [texts, tokens, width], and a mask [texts, tokens, 1] with 0 for padding.
def _first_token(states: Tensor, mask: Tensor) -> Tensor:
    return (states * (mask.cumsum(1) * mask == 1)).sum(1)


def _last_token(states: Tensor, mask: Tensor) -> Tensor:
    is_last = mask.cumsum(1) * mask == mask.sum(1, keepdim=True)
    return (states * is_last).sum(1)


def _max(states: Tensor, mask: Tensor) -> Tensor:
    return states.masked_fill(mask == 0, -torch.inf).amax(1)


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask).sum(1) / mask.sum(1)


def _sum_over_sqrt_length(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask).sum(1) / mask.sum(1) ** 0.5


def _mean_weighted_by_position(states: Tensor, mask: Tensor) -> Tensor:
    return _mean(states, torch.ones_like(mask).cumsum(1) * mask)


class Mode(NamedTuple):
    flag: str  # which names it in older configs
    pool: Callable[[Tensor, Tensor], Tensor]


MODES = {
    "cls": Mode("pooling_mode_cls_token", _first_token),
    "max": Mode("pooling_mode_max_tokens", _max),
    "mean": Mode("pooling_mode_mean_tokens", _mean),
    "mean_sqrt_len_tokens": Mode("pooling_mode_mean_sqrt_len_tokens", _sum_over_sqrt_length),
    "weightedmean": Mode("pooling_mode_weightedmean_tokens", _mean_weighted_by_position),
    "lasttoken": Mode("pooling_mode_lasttoken", _last_token),
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    modules: tuple[Module, ...] = ()  # which follow
    normalize: bool = False  # whether the last of those gives the vector a length of 1
    skipped_tokens: int = 0  # of a default prompt that is left out
    dimensions: int | None = None  # to which the vector is cut at the end

    @classmethod
    def of(cls, store: Store) -> Self:
        if "modules.json" not in store.files:
            return cls()
        try:
            listed = json.loads(store.files["modules.json"]())
            kinds = [module["type"].rpartition(".")[2] for module in listed]
            folders = [module["path"] for module in listed[2:]]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise TensorbitError(f"The modules.json of {store.path} is damaged. Fetch it again.") from error
        try:
            return cls._from_modules(store, kinds, folders)
        except ValueError as cause:
            raise TensorbitError(f"{store.path} cannot embed here: {cause}.") from None

    @classmethod
    def _from_modules(cls, store: Store, kinds: list[str], folders: list[str]) -> Self:
        settings = store.json(POOLING)
        named = settings.get("pooling_mode") or [name for name, mode in MODES.items() if settings.get(mode.flag)]
        modes = (named,) if isinstance(named, str) else tuple(named)
        if kinds[:2] != ["Transformer", "Pooling"]:
            raise ValueError(f"its modules are {', '.join(kinds)}, and must start with Transformer and Pooling")
        if not modes or not set(modes) <= MODES.keys():
            raise ValueError(f"{POOLING} is missing, or names no known pooling")
        return cls(
            modes,
            modules=tuple(load_module(store, kind, folder) for kind, folder in zip(kinds[2:], folders, strict=True)),
            normalize=kinds[-1] == "Normalize",
            skipped_tokens=0 if settings.get("include_prompt", True) else _prompt_tokens(store),
            dimensions=store.json(SENTENCE_SETTINGS).get("truncate_dim"),
        )

    def __call__(self, states: Tensor, real: Tensor) -> Tensor:
        mask = real[..., None].to(states.dtype)
        if self.skipped_tokens:
            mask = mask * (mask.cumsum(1) > self.skipped_tokens)
        vectors = torch.cat([MODES[mode].pool(states, mask) for mode in self.modes], 1)
        for module in self.modules:
            vectors = module(vectors)
        return vectors[:, : self.dimensions].contiguous()


def _prompt_tokens(store: Store) -> int:
    """With the special tokens before it, and without one that closes a text."""
    prompt = default_prompt(store.json(SENTENCE_SETTINGS))
    if not prompt:
        return 0
    is_special = Vocabulary(store).tokenizer.encode(prompt).special_tokens_mask
    return len(is_special) - is_special[-1]
