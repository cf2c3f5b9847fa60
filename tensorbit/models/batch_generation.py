"""Many sequences that advance a token at a time in one batch, so the weights are read once for all of them.

All rows have the same length at every step, so nothing is padded or masked, and any architecture works.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorbit.errors import TensorbitError
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network

RUN = 256  # a token is drawn in two steps, since a running sum over the whole vocabulary is slow
DRAWN_AT_ONCE = 16  # rows, whose logits then stay in the cache
IDLE = 0.2  # the share of finished rows at which the batch shrinks


@dataclass(frozen=True)
class SampleToken:
    """Asks the model for the next token."""

    temperature: float  # 0 takes the likeliest
    top_k: int = 0  # 0 keeps all


# One row. It yields each token that it feeds, or a SampleToken, which is answered with a token that it may then feed.
BatchRow = Generator[int | SampleToken, int, None]


def generate_batch(
    network: Network,
    prefix: Sequence[int],
    scripts: Sequence[BatchRow],
    capacity: int,
    seed: int = 0,
    on_step: Callable[[], object] = int,
) -> None:
    """Run each script to its end, or to `capacity` tokens. All follow `prefix`, which is computed once."""
    decoder, random = Decoder(network), torch.Generator().manual_seed(seed)
    logits = decoder(torch.tensor([list(prefix)])).expand(len(scripts), -1)
    decoder.select([0] * len(scripts), capacity)
    rows, asked = list(scripts), [next(script, None) for script in scripts]
    for position in range(len(prefix), capacity + 1):
        for draw in dict.fromkeys(ask for ask in asked if isinstance(ask, SampleToken)):
            for chosen in torch.tensor([index for index, ask in enumerate(asked) if ask == draw]).split(DRAWN_AT_ONCE):
                for index, token in zip(chosen.tolist(), _choose(logits[chosen], draw, random, network), strict=True):
                    asked[index] = _resume(rows[index], token)
        following = [None if ask is None else _resume(row, None) for row, ask in zip(rows, asked, strict=True)]
        live = [index for index, ask in enumerate(following) if ask is not None]
        if not live or position == capacity:
            return
        if len(live) <= (1 - IDLE) * len(rows):
            decoder.select(live, capacity)
            rows = [rows[index] for index in live]
            asked, following = ([asks[index] for index in live] for asks in (asked, following))
        logits, asked = decoder(torch.tensor([[token or 0] for token in asked])), following
        on_step()


def _resume(script: BatchRow, token: Any) -> int | SampleToken | None:
    try:
        return script.send(token)
    except StopIteration:
        return None


def _choose(logits: Tensor, draw: SampleToken, random: torch.Generator, network: Network) -> list[int]:
    runs = _in_runs(logits)
    peaks = runs.amax(-1)
    if not peaks.amax(-1).isfinite().all():
        network.require_finite()
        raise TensorbitError("The model's logits hold NaN or infinity. Check that it runs in transformers.")
    rows = torch.arange(len(logits), device=logits.device)
    if not draw.temperature:
        run = peaks.argmax(-1)
        return (RUN * run + runs[rows, run].argmax(-1)).tolist()
    if 0 < draw.top_k < logits.shape[1]:
        values, tokens = logits.topk(draw.top_k)
        return tokens[rows, _draw((values / draw.temperature).softmax(-1), random)].tolist()
    weights = runs.sub_(peaks.amax(-1)[:, None, None]).div_(draw.temperature).exp_()
    run = _draw(weights.sum(-1), random)
    return (RUN * run + _draw(weights[rows, run], random)).tolist()


def _in_runs(logits: Tensor) -> Tensor:
    if spare := -logits.shape[1] % RUN:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    return logits.unflatten(1, (-1, RUN))


def _draw(weights: Tensor, random: torch.Generator) -> Tensor:
    mass = weights.cumsum(-1)
    chances = 1 - torch.rand(len(mass), 1, generator=random).to(mass.device)  # above 0, so a weight of 0 never wins
    return torch.searchsorted(mass, chances * mass[:, -1:])[:, 0]
