"""Prune one block, step by step, so that each layer is fitted to the pruned layers before it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tensorbit import kernels
from tensorbit.compress import solvers
from tensorbit.compress.passes import BlockPass, Moments, gather, gather_inputs, gather_routed
from tensorbit.compress.quantize import Quantized, quantize, round_to_nearest
from tensorbit.compress.refit import refit
from tensorbit.compress.selection import Form
from tensorbit.compress.sensitivity import Sensitivity, measure_sensitivity, token_emphasis
from tensorbit.compress.steps import Step, find_steps
from tensorbit.compress.strategies import Strategy
from tensorbit.errors import TensorbitError
from tensorbit.matmul import linear
from tensorbit.models.layers import Layer
from tensorbit.models.network import Product
from tensorbit.models.streaming import Streamer

RELAXATION = 0.03
ROUNDING_DAMPING = 0.3
WIDEST_EIGH = 24576  # cuSOLVER fails on wider matrices, so on a GPU such a layer is solved without the metric


@dataclass(frozen=True)
class Settings:
    strategy: Strategy
    damping: float
    seed: int = 0


@dataclass(frozen=True)
class Solved:
    weight: Tensor  # [outputs, inputs], in the stored type
    error: float  # relative: of the outputs, or of the weights where no data was used
    note: str = ""
    quantized: Quantized | None = None  # what `weight` stands for, if it is stored as integers


def by_magnitude(weight: Tensor, form: Form, note: str = "") -> Solved:
    result = kernels.select(weight, form.pattern) if form.pattern else weight
    quantized = round_to_nearest(result, form.bits) if form.bits else None
    result = solvers.round_to(quantized.weights(), weight.dtype) if quantized else result
    error = ((result - weight).float().norm() / weight.float().norm()).nan_to_num().item()
    return Solved(result, error, note, quantized)


def relax(streamer: Streamer, states: Tensor, dense_states: Tensor) -> None:
    """Forgive a little of the pruned stream's drift after each block.

    Layers that chase old drift learn repairs that fit only the calibration text.
    """
    for batch in streamer.batches:
        states[batch].lerp_(dense_states[batch].to(states.device), RELAXATION)


class BlockPruner:
    """Takes both streams of hidden states through one loaded block, in place."""

    def __init__(self, streamer: Streamer, block: int, chosen: Mapping[Layer, Form], settings: Settings) -> None:
        self.streamer, self.network, self.block = streamer, streamer.network, block
        self.chosen, self.settings = chosen, settings
        self.solved: dict[Layer, Solved] = {}
        self.sensitivity: dict[Layer, Sensitivity] = {}
        self.roundings: list[Callable[[], None]] | None = None  # which wait for the block's refit

    @torch.no_grad()
    def run(self, dense_states: Tensor, states: Tensor, gradient: Tensor | None = None) -> dict[Layer, Solved]:
        """`gradient` is the loss's at the block's output, for a strategy that uses it."""
        if gradient is not None:
            self.sensitivity = measure_sensitivity(self.streamer, self.block, dense_states, gradient)
            self.roundings = []
        products = {layer: layer.product for layer in self.network.layers(self.block) if layer.product}
        steps = find_steps(self.streamer, self.block, states[:1])
        steps = [step for step in steps if any(layer in self.chosen for layer in step.layers)]
        dense = BlockPass(self.streamer, self.block, dense_states, dict(products))
        pruned = BlockPass(self.streamer, self.block, states, dict(products))
        pruned.unsettled = {layer for step in steps for layer in step.layers}
        for step in steps:
            layers = [layer for layer in step.layers if layer in self.chosen]
            if step.routed:
                self._solve_experts(layers, pruned)
            else:
                self._solve_shared(step, layers, pruned, dense, finish=step is steps[-1])
            pruned.settle(step, {layer: self._product(layer) for layer in layers})
        if not steps or steps[-1].routed:
            dense.advance()
        self.streamer.require_finite(self.block, dense_states)
        if gradient is not None:
            self._refit(pruned, dense_states, gradient)
        pruned.advance()
        relax(self.streamer, states, dense_states)
        for layer in self.chosen:
            if layer not in self.solved:
                self._fall_back(layer)
        return self.solved

    def _product(self, layer: Layer) -> Product:
        return partial(linear, weight=self.solved[layer].weight.to(self.network.precision), bias=layer.bias)

    def _fall_back(self, layer: Layer) -> None:
        note = "no calibration token reached it: " + (
            "pruned by magnitude" if self.chosen[layer].pattern else "rounded to nearest"
        )
        self.solved[layer] = by_magnitude(self.network.matrix(layer), self.chosen[layer], note)

    def _solve_shared(self, step: Step, layers: list[Layer], pruned: BlockPass, dense: BlockPass, finish: bool) -> None:
        originals = [self.network.matrix(layer) for layer in layers]
        weight = torch.cat([original.float() for original in originals])
        quick = not (self.settings.strategy.dense_targets or step.writes or finish)
        emphasis = token_emphasis(self.streamer, [self.sensitivity[x] for x in layers]) if self.sensitivity else None
        moments = gather_inputs(step, pruned) if quick else gather(step, pruned, dense, weight, finish, emphasis)
        self._solve(layers, weight, [original.dtype for original in originals], moments)

    def _solve_experts(self, layers: list[Layer], pruned: BlockPass) -> None:
        gathered = gather_routed(layers, pruned)
        for layer in layers:
            moments, original = gathered.pop(layer), self.network.matrix(layer)
            if moments.tokens:
                self._solve([layer], original.float(), [original.dtype], moments)
            else:
                self._fall_back(layer)

    def _solve(self, layers: list[Layer], weight: Tensor, dtypes: list[torch.dtype], moments: Moments) -> None:
        gram = moments.gram()
        if not all(part.sum().isfinite() for part in (gram, moments.cross) if part is not None):
            raise TensorbitError(
                f"The activations at {layers[0].name} hold NaN or infinity. Check that the model runs in transformers."
            )
        rows = [layer.shape[0] for layer in layers]
        try:
            problem = solvers.pose(weight, gram, moments.cross, self.settings.damping)
            results = self._prune(layers, problem, gram)
        except TensorbitError as error:
            raise TensorbitError(f"{layers[0].name}: {error}") from error
        for layer, dtype, before, after in zip(layers, dtypes, weight.split(rows), results, strict=True):
            self.solved[layer] = Solved(solvers.round_to(after, dtype), solvers.output_error(before, after, gram))
        if self.chosen[layers[0]].bits:
            rounding = partial(self._round, layers, gram, problem.scale)
            rounding() if self.roundings is None else self.roundings.append(rounding)

    def _prune(self, layers: list[Layer], problem: solvers.Problem, gram: Tensor) -> list[Tensor]:
        """Each layer's weights. One that stays dense gets the optimum, which repairs the layers before it."""
        targets = dict(zip(layers, problem.target.split([layer.shape[0] for layer in layers]), strict=True))
        results = {layer: target / problem.scale for layer, target in targets.items() if not self.chosen[layer].pattern}
        if pruned := [layer for layer in layers if layer not in results]:
            problem = replace(problem, target=torch.cat([targets[x] for x in pruned])) if results else problem
            result = self._solver(pruned)(problem)
            if self.settings.strategy.restores_energy:
                result = solvers.restore_energy(result, problem.target / problem.scale, gram)
            results |= zip(pruned, result.split([layer.shape[0] for layer in pruned]), strict=True)
        return [results[layer] for layer in layers]

    def _round(self, layers: list[Layer], gram: Tensor, scale: Tensor) -> None:
        weights, bits = torch.cat([self.solved[layer].weight.float() for layer in layers]), self.chosen[layers[0]].bits
        assert bits is not None
        hessian = gram / scale / scale[:, None]
        hessian.diagonal().fill_(1 + ROUNDING_DAMPING)
        whole = quantize(weights, hessian, scale, bits, balanced=layers[0].slot is None)  # experts share a tensor
        for layer, part in zip(layers, whole.split([layer.shape[0] for layer in layers]), strict=True):
            weight = solvers.round_to(part.weights(), self.solved[layer].weight.dtype)
            error = solvers.output_error(self.network.matrix(layer).float(), weight.float(), gram)
            self.solved[layer] = Solved(weight, error, quantized=part)

    def _solver(self, layers: list[Layer]) -> Callable[[solvers.Problem], Tensor]:
        pattern = self.chosen[layers[0]].pattern
        decomposable = self.network.device.type == "cpu" or layers[0].shape[1] <= WIDEST_EIGH
        if decomposable and all(layer in self.sensitivity for layer in layers):
            metrics = [metric for layer in layers for metric in self.sensitivity.pop(layer).metrics()]
            return partial(solvers.weighted_admm, metrics=metrics, pattern=pattern)  # type: ignore[arg-type]
        return partial(getattr(solvers, str(self.settings.strategy.solver)), pattern=pattern)

    def _refit(self, pruned: BlockPass, targets: Tensor, gradient: Tensor) -> None:
        pruned.memo.clear()
        for layer, product in pruned.products.items():
            layer.product = product
        start = {layer: solved.weight for layer, solved in self.solved.items() if not solved.note}
        better = refit(self.streamer, self.block, start, pruned.states, targets, gradient, self.settings.seed)
        for layer, weight in better.items():
            self.solved[layer] = replace(self.solved[layer], weight=solvers.round_to(weight, start[layer].dtype))
        while self.roundings:
            self.roundings.pop()()
        pruned.products.update({layer: self._product(layer) for layer in start})
