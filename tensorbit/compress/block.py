"""Prune one block, step by step, so that each layer is fitted to the compressed layers before it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.compress import solvers
from tensorbit.compress.hessian import factored
from tensorbit.compress.moments import Moments
from tensorbit.compress.passes import BlockPass, gather, gather_inputs, gather_routed
from tensorbit.compress.refit import refit
from tensorbit.compress.rounder import Rounder
from tensorbit.compress.sensitivity import Sensitivity, measure_sensitivity, token_emphasis
from tensorbit.compress.solved import UNREACHED, Solved, by_magnitude, dequantized
from tensorbit.compress.steps import Step, find_steps
from tensorbit.compress.strategies import Strategy
from tensorbit.errors import TensorbitError
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import Product
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.planning.form import Form

RELAXATION = 0.03  # the share of its drift that the compressed stream is forgiven after each block
# Most of the residual stream's drift is noise to a layer that writes there. So its repair is damped further: by this,
# times the root of its inputs over the tokens.
DRIFT_DAMPING = 1.5
ROUGH_DAMPING = 0.1  # from which the damping far outweighs what bf16 products leave in the statistics
WIDEST_EIGH = 24576  # cuSOLVER fails on wider matrices, so on a GPU such a layer is solved without the metric


@dataclass(frozen=True)
class Settings:
    strategy: Strategy
    damping: float
    rounder: Rounder
    seed: int = 0


class _Rounding(NamedTuple):
    """Layers that share an input, with its statistics."""

    layers: list[Layer]
    gram: Tensor
    tokens: int


def relax(streamer: Streamer, states: Tensor, dense_states: Tensor) -> None:
    """Move the compressed stream a little towards the dense one.

    Layers that chase old drift learn repairs that fit only the calibration text.
    """
    for batch in streamer.batches:
        states[batch].lerp_(dense_states[batch].to(states.device), RELAXATION)


def _split_rows(matrix: Tensor, layers: list[Layer]) -> dict[Layer, Tensor]:
    """Each layer's rows of a matrix in which they are stacked."""
    return dict(zip(layers, matrix.split([layer.shape[0] for layer in layers]), strict=True))


class BlockPruner:
    """Takes the dense and the compressed stream of hidden states through one loaded block, in place.

    `forms` holds the layers that it solves. Even those that share an input may differ in pattern and in bits.
    `rounded` holds the weights of those that were only rounded, which the compressed stream meets as they are.
    """

    def __init__(
        self,
        streamer: Streamer,
        block: int,
        forms: Mapping[Layer, Form],
        rounded: Mapping[Layer, Tensor],
        settings: Settings,
    ) -> None:
        self.streamer = streamer
        self.network = streamer.network
        self.block = block
        self.forms = forms
        self.rounded = rounded
        self.settings = settings
        self.moments_dtype = self.network.precision if settings.damping >= ROUGH_DAMPING else torch.float32
        self.solved: dict[Layer, Solved] = {}
        self.sensitivity: dict[Layer, Sensitivity] = {}
        self.after_refit: list[_Rounding] = []  # a strategy that refits the block rounds only after that

    @torch.no_grad()
    def run(self, dense_states: Tensor, states: Tensor, gradient: Tensor | None = None) -> dict[Layer, Solved]:
        """`gradient` is the loss's at the block's output, for a strategy that uses it."""
        if gradient is not None:
            self.sensitivity = measure_sensitivity(self.streamer, self.block, dense_states, gradient)
        all_steps = find_steps(self.streamer, self.block, states[:1])
        steps = [step for step in all_steps if self._changing(step)]
        dense = BlockPass(self.streamer, self.block, dense_states)
        compressed = BlockPass(self.streamer, self.block, states)
        compressed.products |= {layer: self._product(layer, weight) for layer, weight in self.rounded.items()}
        compressed.unsettled = {layer for step in steps for layer in step.layers}
        for step in steps:
            if step.routed:
                self._solve_experts(step, compressed)
            else:
                self._solve_shared(step, compressed, dense, is_last=step is steps[-1])
            compressed.settle(step, self._solved_products(self._changing(step)))
        if not steps or steps[-1].routed:  # otherwise the last step has advanced the dense stream
            dense.advance()
        self.streamer.require_finite(self.block, dense_states)
        if gradient is not None:
            self._refit(compressed, dense_states, gradient)
        compressed.advance()
        relax(self.streamer, states, dense_states)
        for layer in self.forms:
            if layer not in self.solved:
                self._solve_without_data(layer)
        return self.solved

    def _changing(self, step: Step) -> list[Layer]:
        return [layer for layer in step.layers if layer in self.forms]

    def _product(self, layer: Layer, weight: Tensor) -> Product:
        return partial(linear, weight=weight.to(self.network.precision), bias=layer.bias)

    def _solved_products(self, layers: Iterable[Layer]) -> dict[Layer, Product]:
        return {layer: self._product(layer, self.solved[layer].weight) for layer in layers}

    def _solve_without_data(self, layer: Layer) -> None:
        form = self.forms[layer]
        way = "pruned by magnitude" if form.pattern else "rounded to nearest"
        self.solved[layer] = by_magnitude(self.settings.rounder, layer, form, UNREACHED.format(way))

    def _solve_shared(self, step: Step, compressed: BlockPass, dense: BlockPass, is_last: bool) -> None:
        originals = {layer: self.network.matrix(layer) for layer in self._changing(step)}
        emphasis = None
        if self.sensitivity:
            emphasis = token_emphasis(self.streamer, [self.sensitivity[layer] for layer in originals])
        if self.settings.strategy.dense_targets or step.writes or is_last:
            moments = gather(step, compressed, dense, self.moments_dtype, is_last, emphasis)
        else:
            moments = gather_inputs(step, compressed, self.moments_dtype)
        self._solve(originals, moments, step.writes)

    def _solve_experts(self, step: Step, compressed: BlockPass) -> None:
        layers = self._changing(step)
        gathered = gather_routed(layers, compressed, self.moments_dtype)
        for layer in layers:
            moments = gathered.pop(layer)
            if moments.tokens:
                self._solve({layer: self.network.matrix(layer)}, moments, writes=False)
            else:
                self._solve_without_data(layer)

    def _solve(self, originals: dict[Layer, Tensor], moments: Moments, writes: bool) -> None:
        """Prune and round layers that share an input."""
        layers = list(originals)
        stacked = torch.cat(list(originals.values())).float()
        gram, cross = moments.gram(), moments.cross()
        if not all(part.sum().isfinite() for part in (gram, cross) if part is not None):
            raise TensorbitError(
                f"The activations at {layers[0].name} hold NaN or infinity. Check that the model runs in transformers."
            )
        try:
            optimum = stacked if cross is None else self._repaired(stacked, gram, cross, moments.tokens, writes)
            problem = solvers.pose(optimum, gram, self.settings.damping, moments.tokens)
            weights, masks = self._prune(layers, problem, gram)
        except TensorbitError as error:
            raise TensorbitError(f"{layers[0].name}: {error}") from error
        for layer, before in _split_rows(stacked, layers).items():
            weight = solvers.round_to(weights[layer], originals[layer].dtype)
            error_size = solvers.output_error(before, weights[layer], gram)
            self.solved[layer] = Solved(weight, masks.get(layer), error=error_size)

        rounding = _Rounding([layer for layer in layers if self.forms[layer].number_format], gram, moments.tokens)
        if not rounding.layers:
            return
        if self.settings.strategy.gradients:
            self.after_refit.append(rounding)
        else:
            self._round(rounding)

    def _repaired(self, weight: Tensor, gram: Tensor, cross: Tensor, tokens: int, writes: bool) -> Tensor:
        """The dense weights that best make up for the compressed layers before them."""
        damping = self.settings.damping
        if writes:
            return solvers.repaired(weight, gram, cross, damping + DRIFT_DAMPING * math.sqrt(len(gram) / tokens))
        identity = torch.eye(len(gram), device=gram.device)
        to_dense_inputs = solvers.repaired(identity, gram, cross, damping)  # one map serves any number of rows
        return linear(weight, to_dense_inputs.T)

    def _prune(
        self, layers: list[Layer], problem: solvers.Problem, gram: Tensor
    ) -> tuple[dict[Layer, Tensor], dict[Layer, Tensor]]:
        """Each layer's weights, and each pruned layer's mask.

        A layer that stays dense gets the unconstrained optimum, which repairs the layers before it.
        """
        targets = _split_rows(problem.target, layers)
        weights = {}
        masks: dict[Layer, Tensor] = {}
        by_pattern: dict[Pattern, list[Layer]] = defaultdict(list)
        for layer in layers:
            if pattern := self.forms[layer].pattern:
                by_pattern[pattern].append(layer)
            else:
                weights[layer] = targets[layer] / problem.scale
        for pattern, alike in by_pattern.items():
            own_problem = problem
            if alike != layers:
                own_problem = replace(problem, target=torch.cat([targets[layer] for layer in alike]))
            pruned, mask = self._solver(alike)(own_problem, pattern)
            if self.settings.strategy.restores_energy:
                pruned = solvers.restore_energy(pruned, own_problem.target / problem.scale, gram)
            weights |= _split_rows(pruned, alike)
            masks |= _split_rows(mask, alike)
        return weights, masks

    def _solver(self, layers: list[Layer]) -> Callable[[solvers.Problem, Pattern], solvers.Pruned]:
        decomposable = self.network.device.type == "cpu" or layers[0].shape[1] <= WIDEST_EIGH
        if decomposable and all(layer in self.sensitivity for layer in layers):
            metrics = [metric for layer in layers for metric in self.sensitivity.pop(layer).metrics()]
            return partial(solvers.weighted_admm, metrics=metrics)
        return getattr(solvers, str(self.settings.strategy.solver))

    def _round(self, rounding: _Rounding) -> None:
        layers, gram, tokens = rounding
        rounder = self.settings.rounder
        hessian = factored(gram, tokens)
        formats = {layer: row for layer in layers if (row := self.forms[layer].number_format)}
        rounder.choose_factors({layer: self.solved[layer].weight for layer in layers}, formats, hessian)
        for layer, number_format in formats.items():
            unrounded = self.solved[layer]
            quantized = rounder.round(layer, unrounded.weight, number_format, hessian, unrounded.mask)
            weight = dequantized(quantized, unrounded.weight.dtype, self.network.device)
            error = solvers.output_error(self.network.matrix(layer).float(), weight.float(), gram)
            self.solved[layer] = Solved(weight, unrounded.mask, quantized, error)

    def _refit(self, compressed: BlockPass, targets: Tensor, gradient: Tensor) -> None:
        compressed.memo.clear()
        for layer, product in compressed.products.items():
            layer.product = product
        calibrated = {layer: solved for layer, solved in self.solved.items() if not solved.note}
        better = refit(self.streamer, self.block, calibrated, compressed.states, targets, gradient, self.settings.seed)
        for layer, weight in better.items():
            start = calibrated[layer]
            self.solved[layer] = replace(start, weight=solvers.round_to(weight, start.weight.dtype))
        while self.after_refit:
            self._round(self.after_refit.pop())
        compressed.products.update(self._solved_products(calibrated))
