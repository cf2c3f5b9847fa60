"""One vector for a text, as its sentence-transformers files say. Without them, it is the mean of its tokens."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store

POOLING = "1_Pooling/config.json"


# Each of these takes states [texts, tokens, width], and a mask [texts, tokens, 1] with 0 for padding.
def _first_token(states: Tensor, mask: Tensor) -> Tensor:
    return states[:, 0]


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
    return _mean(states, mask.cumsum(1) * mask)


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
    normalize: bool = False

    @classmethod
    def of(cls, store: Store) -> Self:
        if "modules.json" not in store.files:
            return cls()
        try:
            kinds = [module["type"].rpartition(".")[2] for module in json.loads(store.files["modules.json"]())]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise TensorbitError(f"The modules.json of {store.path} is damaged. Fetch it again.") from error
        settings = store.json(POOLING)
        named = settings.get("pooling_mode") or [name for name, mode in MODES.items() if settings.get(mode.flag)]
        modes = (named,) if isinstance(named, str) else tuple(named)
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            cause = f"its modules are {', '.join(kinds)}, and only Pooling and Normalize can follow the Transformer"
        elif not modes or not set(modes) <= MODES.keys():
            cause = f"{POOLING} is missing, or names no known pooling"
        elif store.json("config_sentence_transformers.json").get("default_prompt_name"):
            cause = "it has a default prompt. Remove default_prompt_name, and put the prompt in your texts"
        else:
            return cls(modes, "Normalize" in kinds)
        raise TensorbitError(f"{store.path} cannot embed here: {cause}.")

    def __call__(self, states: Tensor, real: Tensor) -> Tensor:
        mask = real[..., None].to(states.dtype)
        pooled = torch.cat([MODES[mode].pool(states, mask) for mode in self.modes], 1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalize else pooled
