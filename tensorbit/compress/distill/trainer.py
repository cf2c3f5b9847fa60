"""One step of distillation: the KL divergence from the dense model's logits, and Adam."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tensorbit.compress.distill.process_group import Team, local
from tensorbit.compress.distill.sharded_model import Resident
from tensorbit.compress.distill.weights import Floats, Integers
from tensorbit.compress.storing import read_solved
from tensorbit.dtypes import torch_dtype
from tensorbit.models.layers import Layer
from tensorbit.models.modality import kl_divergence
from tensorbit.models.network import Network
from tensorbit.planning.plan import Plan

HEAD_TOKENS = 256  # whose logits exist at once
HIDDEN_WEIGHT = 1.0
DOCUMENT_BATCHES = 3  # in a step
SOFTMAX_ROWS = 8  # on a CPU, where they then stay in the cache


class Trainer:
    """Trains the compressed layers of `student`, and its norms and biases."""

    def __init__(
        self, student: Network, teacher: Network, plan: Plan, sample: Tensor, team: Team, recompute: bool
    ) -> None:
        self.team, self.entries, self.modality = team, student.store.entries, student.modality
        self.plan = plan
        self.teacher = Resident(teacher, sample, team, lambda _: False)
        self.student = Resident(student, sample, team, self._is_compressed, recompute)
        self.targets: dict[tuple[int, int], Tensor] = {}  # the teacher's last states, by lesson and batch
        self.matrices: dict[Layer, tuple[nn.Parameter, Floats | Integers]] = {
            layer: (parameter, self._rows(student, layer))
            for unit in self.student.units
            for layer, parameter in zip(unit.layers, unit.matrices, strict=True)
            if parameter.requires_grad
        }
        self.vectors = {
            name: (vector.requires_grad_(), Floats(vector.detach(), torch_dtype(self.entries[name].dtype)))
            for name, vector in student.vectors().items()
        }

    def _is_compressed(self, layer: Layer) -> bool:
        return self.plan.tensors[layer.sources[0]].changes

    def _rows(self, network: Network, layer: Layer) -> Floats | Integers:
        dtype = torch_dtype(self.entries[layer.sources[0]].dtype)
        start = read_solved(network.store, layer, network.device)
        mask = None if start.mask is None else self.team.rows(start.mask)
        if start.quantized:
            return Integers(start.quantized.with_rows(self.team.rows), dtype, mask)
        return Floats(self.team.rows(start.weight), dtype, mask)

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, as this process holds it. Call `publish` after changing it."""
        named = {layer.name: rows for layer, (_, rows) in self.matrices.items()}
        named |= {name: vector for name, (_, vector) in self.vectors.items()}
        return {
            f"{name}.{index}.{key}": getattr(latent, key)
            for name, rows in named.items()
            for index, latent in enumerate(rows.latents)
            for key in ("values", "mean", "square")
        }

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, rows in (*self.matrices.values(), *self.vectors.values()):
            local(parameter).copy_(rows.weights())

    @torch.no_grad()
    def loss(self, windows: Tensor) -> float:
        """In nats a token, or as `_sample_loss` has it. The processes share the windows, and all take equally many."""
        total = 0.0
        for start in range(0, len(windows), self.team.size):
            own = self.modality.trimmed(windows[min(start + self.team.rank, len(windows) - 1)][None])
            finals = self.student.final(own), self.teacher.final(own)
            if self.modality.causal:
                found = sum(kl_divergence(*pair).item() for pair in self._logits(own, *finals)) / own.numel()
            else:
                found = self._sample_loss(own, *finals).item()
            total += found if start + self.team.rank < len(windows) else 0.0
        return sum(self.team.gather(total)) / len(windows)

    def _sample_loss(self, samples: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
        """A label says little, so the last hidden states count too: their squared error, as a share of their energy."""
        rows = self.student.streamer.head(samples, ours)
        with torch.no_grad():
            target = self.teacher.streamer.head(samples, theirs)
        errors, real = (ours - theirs).square().sum(-1) / theirs.square().sum(-1), self.modality.token_mask(samples)
        errors = errors if real is None else errors[real.to(errors.device)]
        return len(samples) * (self.modality.distance(rows, target) / len(rows) + HIDDEN_WEIGHT * errors.mean())

    def step(self, windows: Tensor, rate: float, step: int, lesson: int | None = None) -> bool:
        """`windows` are this process's own, and `lesson` names them if they come again. False for a NaN or infinity."""
        if (real := self.modality.token_mask(windows)) is None:
            batches = [windows[batch] for batch in self.student.streamer.batches]
        else:  # documents of about equal length go together
            order = real.sum(1).argsort(stable=True)
            batches = [self.modality.trimmed(windows[part]) for part in order.chunk(DOCUMENT_BATCHES)]
        for index, batch in enumerate(batches):
            self._backward(batch, self._target(batch, None if lesson is None else (lesson, index)))
        return self._move(rate, step)

    @torch.no_grad()
    def _target(self, windows: Tensor, key: tuple[int, int] | None) -> Tensor:
        if key in self.targets:
            return self.targets[key].to(self.team.device)
        target = self.teacher.final(windows)
        if key is not None:
            self.targets[key] = target.cpu()
        return target

    @torch.no_grad()
    def _move(self, rate: float, step: int) -> bool:
        slopes = [torch.zeros_like(x) if x.grad is None else x.grad for x, _ in self.vectors.values()]
        shared = self.team.mean(torch.cat(slopes)).split([*map(len, slopes)]) if slopes else ()
        moves = [(pair, local(pair[0].grad)) for pair in self.matrices.values() if pair[0].grad is not None]
        for (parameter, rows), slope in (*moves, *zip(self.vectors.values(), shared, strict=True)):
            rows.move(slope, rate, step)
            local(parameter).copy_(rows.weights())
            parameter.grad = None
        return all(slope.isfinite().all() for slope in shared)

    def _backward(self, windows: Tensor, target: Tensor) -> None:
        final = self.student.final(windows)
        if not self.modality.causal:
            self._sample_loss(windows, final, target).backward()
            return
        cut = final.detach().requires_grad_()
        for ours, theirs in self._logits(windows, cut, target):
            ours.backward(_slope(ours.detach(), theirs))
        assert cut.grad is not None
        final.backward(cut.grad)

    def _logits(self, windows: Tensor, ours: Tensor, theirs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for window in range(len(windows)):
            for start in range(0, windows.shape[1], HEAD_TOKENS):
                part = slice(window, window + 1), slice(start, start + HEAD_TOKENS)
                with torch.no_grad():
                    target = self.teacher.streamer.head(windows[part], theirs[part])
                yield self.student.streamer.head(windows[part], ours[part]), target


def _slope(ours: Tensor, theirs: Tensor) -> Tensor:
    """Of the divergence, by our logits. It takes the place of `theirs`."""
    rows = SOFTMAX_ROWS if ours.is_cpu else len(ours)
    for own, target in zip(ours.split(rows), theirs.split(rows), strict=True):
        torch.sub(own.softmax(-1, torch.float32), target.softmax(-1, torch.float32), out=target)
    return theirs
