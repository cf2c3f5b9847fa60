"""One vector for a text, as its sentence-transformers files say. Without them, it is the mean of its tokens."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store

POOLING = "1_Pooling/config.json"


def _weighted(states: Tensor, weights: Tensor, power: float = 1.0) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1) ** power


def _places(real: Tensor) -> Tensor:
    return real.cumsum(1) * real


# Each takes [texts, tokens, width], and [texts, tokens, 1] with 0 for padding. By name, and by its older flag.
MODES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda states, real: states[:, 0],
    ("max", "max_tokens"): lambda states, real: states.masked_fill(real == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): _weighted,
    ("mean_sqrt_len_tokens",) * 2: lambda states, real: _weighted(states, real, 0.5),
    ("weightedmean", "weightedmean_tokens"): lambda states, real: _weighted(states, _places(real)),
    ("lasttoken",) * 2: lambda states, real: (states * (_places(real) == real.sum(1, keepdim=True))).sum(1),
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
        named = settings.get("pooling_mode") or [name for name, flag in MODES if settings.get(f"pooling_mode_{flag}")]
        modes = (named,) if isinstance(named, str) else tuple(named)
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            cause = f"its modules are {', '.join(kinds)}, and only Pooling and Normalize can follow the Transformer"
        elif not modes or not set(modes) <= {name for name, _ in MODES}:
            cause = f"{POOLING} is missing, or names no known pooling"
        elif store.json("config_sentence_transformers.json").get("default_prompt_name"):
            cause = "it has a default prompt. Remove default_prompt_name, and put the prompt in your texts"
        else:
            return cls(modes, "Normalize" in kinds)
        raise TensorbitError(f"{store.path} cannot embed here: {cause}.")

    def __call__(self, states: Tensor, real: Tensor) -> Tensor:
        ways, real = {name: way for (name, _), way in MODES.items()}, real[..., None].to(states.dtype)
        pooled = torch.cat([ways[mode](states, real) for mode in self.modes], 1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalize else pooled
