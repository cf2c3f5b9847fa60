"""Round and prune every matrix once on trial, to learn what each would cost in any form.

The trials are solved on one part of the calibration windows, and judged on another. A third stream of states
goes through all the rounded layers together. Its real KL divergence turns the estimates into that measure.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.compress import solvers
from tensorbit.compress.block import ROUNDING_DAMPING
from tensorbit.compress.harm import harm_of_changes, pruned_on_trial
from tensorbit.compress.levels import round_to_nearest
from tensorbit.compress.passes import BlockPass, Moments
from tensorbit.compress.quantize import column_factors, quantize
from tensorbit.compress.steps import find_steps
from tensorbit.compress.strategies import trial_windows
from tensorbit.compress.tables import read_table, solve_table
from tensorbit.data.spread import spread
from tensorbit.formats.overlay import Overlay
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.planning.measurements import TRIAL_FORMAT

PRUNING_DAMPING = 0.3
# Without the last refits and the rarer scales, which gain about alike everywhere.
QUICK_FORMAT = replace(TRIAL_FORMAT, refits=0, scale_trials=TRIAL_FORMAT.scale_trials[:2])


class TrialWindows(NamedTuple):
    """The numbers of the calibration windows in each part."""

    solving: list[int]
    judging: list[int]


def split_for_trials(windows: Tensor) -> TrialWindows:
    """Two parts with no window in common, if there are two windows."""
    count = trial_windows(len(windows), windows.shape[1])
    chosen = spread(range(len(windows)), 2 * count)
    return TrialWindows(chosen[::2], chosen[1::2] or chosen)


@dataclass
class TrialStates:
    """The hidden states at the next block's input, and the harm that has been found before it."""

    solving: Tensor
    judging: Tensor
    rounded: Tensor  # of the judging windows, through the layers that were rounded on trial
    rounding_harm: Counter[str]
    pruning_harm: Counter[str]


@dataclass(frozen=True)
class Trials:
    solving: Streamer
    judging: Streamer
    pattern: Pattern

    @property
    def network(self) -> Network:
        return self.solving.network

    def start(self) -> TrialStates:
        judging = self.judging.embed()
        return TrialStates(self.solving.embed(), judging, judging.clone(), Counter(), Counter())

    @torch.no_grad()
    def run(self, block: int, states: TrialStates, gradients: Tensor) -> None:
        """Take the states through one loaded block. `gradients` are those at its output, for the judging windows."""
        precision = self.network.precision
        rounded: dict[Layer, Tensor] = {}
        rounding: dict[Layer, Tensor] = {}
        pruning: dict[Layer, Tensor] = {}
        for layers, gram in self._statistics(block, states.solving):
            rows = [layer.shape[0] for layer in layers]
            weight = torch.cat([self.network.matrix(layer).float() for layer in layers])
            trial = _rounded_on_trial(weight, gram)
            rounded |= dict(zip(layers, trial.to(precision).split(rows), strict=True))
            rounding |= dict(zip(layers, (trial - weight).to(precision).split(rows), strict=True))
            if weight.shape[1] % self.pattern.m == 0:
                trial = pruned_on_trial(weight, gram, PRUNING_DAMPING, self.pattern)
                pruning |= dict(zip(layers, (trial - weight).to(precision).split(rows), strict=True))
        harms = harm_of_changes(self.judging, block, states.judging, gradients, [rounding, pruning], advance=True)
        self.judging.require_finite(block, states.judging)
        states.rounding_harm.update(harms[0])
        states.pruning_harm.update(harms[1])
        for layer, weight in rounded.items():
            layer.product = partial(linear, weight=weight, bias=layer.bias)
        self.judging.advance(block, states.rounded)

    def _statistics(self, block: int, states: Tensor) -> list[tuple[list[Layer], Tensor | None]]:
        """Layers that share an input, with its X'X if any token reached them. The states go through the block."""
        groups: list[list[Layer]] = []
        for step in find_steps(self.solving, block, states[:1]):
            groups += [[expert] for expert in step.layers] if step.routed else [step.layers]
        moments = {first: Moments(first.shape[1], self.network.device) for first, *_ in groups}
        stream = BlockPass(self.solving, block, states, remember=False)
        for batch in self.solving.batches:
            states[batch] = stream.visit(batch, list(moments), lambda layer, inputs: moments[layer].add(inputs))
        for layer, product in stream.products.items():
            layer.product = product
        return [(layers, moments[layers[0]].gram() if moments[layers[0]].tokens else None) for layers in groups]


def _rounded_on_trial(weight: Tensor, gram: Tensor | None) -> Tensor:
    if gram is None:
        return round_to_nearest(weight, TRIAL_FORMAT).weights()
    input_sizes = solvers.input_sizes(gram)
    hessian = solvers.damped_hessian(gram, input_sizes, ROUNDING_DAMPING)
    kept = torch.ones_like(weight, dtype=torch.bool)
    factors = column_factors(weight, kept, input_sizes, TRIAL_FORMAT)
    return quantize(weight, kept, hessian, input_sizes, factors, QUICK_FORMAT).weights()


def with_rounded_table(network: Network, name: str, gram: Tensor | None, copies: list[str]) -> Network:
    """The dense model, with one table rounded on trial. Its tied `copies` are too."""
    table = solve_table(read_table(network, name), gram, QUICK_FORMAT)
    store = Overlay(network.store)
    store.replace(dict.fromkeys([name, *copies], table.weights()))
    return Network(store, network.device, network.precision)
