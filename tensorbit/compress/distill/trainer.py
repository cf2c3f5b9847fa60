"""One step of distillation: the KL divergence from the teacher's logits, and Adam."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tensorbit.compress.distill.process_group import ProcessGroup, local_shard
from tensorbit.compress.distill.sharded_model import ShardedModel
from tensorbit.compress.distill.weights import FloatWeights, IntegerWeights
from tensorbit.compress.storing import read_solved
from tensorbit.dtypes import torch_dtype
from tensorbit.models.layers import Layer
from tensorbit.models.modality import kl_divergence
from tensorbit.models.network import Network
from tensorbit.planning.form import Form

HEAD_TOKENS = 256  # whose logits exist at once
HIDDEN_LOSS_WEIGHT = 1.0
DOCUMENT_MICRO_BATCHES = 3  # in a step
SOFTMAX_ROWS = 8  # on a CPU, where they then stay in the cache


class TrainedTensor(NamedTuple):
    """A parameter that the student computes with, and the weights behind it that Adam moves."""

    parameter: Tensor
    weights: FloatWeights | IntegerWeights

    @torch.no_grad()
    def refresh(self) -> None:
        """Set the parameter to the weights as they would be stored."""
        local_shard(self.parameter).copy_(self.weights.as_stored())

    def update(self, gradient: Tensor, rate: float, step: int) -> None:
        self.weights.update(gradient, rate, step)
        self.refresh()
        self.parameter.grad = None


class Trainer:
    """Trains the layers of `student` that the plan's `forms` change, and its norms and biases."""

    def __init__(
        self,
        student: Network,
        teacher: Network,
        forms: Mapping[str, Form],
        example_batch: Tensor,
        group: ProcessGroup,
        recompute: bool = False,
    ) -> None:
        self.group = group
        self.forms = {layer: forms[layer.sources[0]] for layer in student.block_layers()}
        self.modality = student.modality
        compressed = {layer for layer, form in self.forms.items() if form.changes}
        self.teacher = ShardedModel(teacher, example_batch, group)
        self.student = ShardedModel(student, example_batch, group, compressed, recompute)
        self.teacher_cache: dict[tuple[int, int], Tensor] = {}  # its last hidden states, by batch and micro-batch

        self.matrices: dict[Layer, TrainedTensor] = {}
        for block in self.student.blocks:
            for layer, parameter in zip(block.layers, block.matrices, strict=True):
                if layer in compressed:
                    self.matrices[layer] = TrainedTensor(parameter, self._read_weights(student, layer))
        self.vectors: dict[str, TrainedTensor] = {}
        for name, vector in student.vectors().items():
            weights = FloatWeights(vector.detach(), torch_dtype(student.store.entries[name].dtype))
            self.vectors[name] = TrainedTensor(vector.requires_grad_(), weights)

    def _read_weights(self, network: Network, layer: Layer) -> FloatWeights | IntegerWeights:
        """Read this process's rows of a layer, and of its mask, from the container."""
        dtype = torch_dtype(network.store.entries[layer.sources[0]].dtype)
        stored = read_solved(network.store, layer, network.device)
        mask = None if stored.mask is None else self.group.local_rows(stored.mask)
        if stored.quantized:
            return IntegerWeights(stored.quantized.with_rows(self.group.local_rows), dtype, mask, network.device)
        return FloatWeights(self.group.local_rows(stored.weight), dtype, mask)

    def state(self) -> dict[str, Tensor]:
        """Return this process's part of all that a step changes, by its names in a checkpoint.

        Call `refresh_parameters` after changing it.
        """
        by_name = {layer.name: trained for layer, trained in self.matrices.items()} | self.vectors
        state = {}
        for name, trained in by_name.items():
            for index, master in enumerate(trained.weights.masters):
                state[f"{name}.{index}.values"] = master.values
                state[f"{name}.{index}.mean"] = master.first_moment
                state[f"{name}.{index}.square"] = master.second_moment
        return state

    def refresh_parameters(self) -> None:
        for trained in (*self.matrices.values(), *self.vectors.values()):
            trained.refresh()

    def step(self, samples: Tensor, rate: float, step: int, batch_index: int | None = None) -> bool:
        """Train on this process's samples, and return whether the gradients were finite.

        With a `batch_index`, the teacher's states are cached for when the same batch comes again.
        """
        for index, micro_batch in enumerate(self._micro_batches(samples)):
            cache_key = None if batch_index is None else (batch_index, index)
            self._backward(micro_batch, self._teacher_hidden(micro_batch, cache_key))
        return self._update(rate, step)

    @torch.no_grad()
    def loss(self, samples: Tensor) -> float:
        """Return the mean loss, which for a language model is in nats a token. The processes share the samples."""
        total = 0.0
        for start in range(0, len(samples), self.group.size):
            index = start + self.group.rank
            # FSDP needs every process to run equally often, so one that has no sample left repeats the last.
            loss = self._sample_loss(self.modality.trimmed(samples[min(index, len(samples) - 1)][None]))
            if index < len(samples):
                total += loss
        return sum(self.group.gather(total)) / len(samples)

    def _sample_loss(self, sample: Tensor) -> float:
        student_hidden = self.student.last_hidden(sample)
        teacher_hidden = self.teacher.last_hidden(sample)
        if not self.modality.causal:
            return self._encoder_loss(sample, student_hidden, teacher_hidden).item()
        chunks = self._logit_chunks(sample, student_hidden, teacher_hidden)
        return sum(kl_divergence(student, teacher).item() for student, teacher in chunks) / sample.numel()

    def _encoder_loss(self, samples: Tensor, student_hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
        """Sum the outputs' distance, and since a label says little, the hidden states' relative squared error."""
        outputs = self.student.head(samples, student_hidden)
        with torch.no_grad():
            targets = self.teacher.head(samples, teacher_hidden)
        errors = (student_hidden - teacher_hidden).square().sum(-1) / teacher_hidden.square().sum(-1)
        token_mask = self.modality.token_mask(samples)
        if token_mask is not None:
            errors = errors[token_mask.to(errors.device)]
        output_loss = self.modality.distance(outputs, targets) / len(outputs)
        return len(samples) * (output_loss + HIDDEN_LOSS_WEIGHT * errors.mean())

    def _micro_batches(self, samples: Tensor) -> list[Tensor]:
        token_mask = self.modality.token_mask(samples)
        if token_mask is None:
            return [samples[rows] for rows in self.student.streamer.batches]
        by_length = token_mask.sum(1).argsort(stable=True)  # documents of about equal length need little padding
        return [self.modality.trimmed(samples[rows]) for rows in by_length.chunk(DOCUMENT_MICRO_BATCHES)]

    @torch.no_grad()
    def _teacher_hidden(self, samples: Tensor, cache_key: tuple[int, int] | None) -> Tensor:
        if cache_key in self.teacher_cache:
            return self.teacher_cache[cache_key].to(self.group.device)
        hidden = self.teacher.last_hidden(samples)
        if cache_key is not None:
            self.teacher_cache[cache_key] = hidden.cpu()
        return hidden

    def _backward(self, samples: Tensor, teacher_hidden: Tensor) -> None:
        """Add the samples' gradients to the parameters'."""
        student_hidden = self.student.last_hidden(samples)
        if not self.modality.causal:
            self._encoder_loss(samples, student_hidden, teacher_hidden).backward()
            return
        # The head's backward pass runs chunk by chunk, and the blocks' only once.
        head_inputs = student_hidden.detach().requires_grad_()
        for student_logits, teacher_logits in self._logit_chunks(samples, head_inputs, teacher_hidden):
            student_logits.backward(_kl_gradient_(student_logits.detach(), teacher_logits))
        assert head_inputs.grad is not None
        student_hidden.backward(head_inputs.grad)

    def _logit_chunks(
        self, windows: Tensor, student_hidden: Tensor, teacher_hidden: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the student's and the teacher's logits, for HEAD_TOKENS at a time."""
        for window in range(len(windows)):
            for start in range(0, windows.shape[1], HEAD_TOKENS):
                chunk = (slice(window, window + 1), slice(start, start + HEAD_TOKENS))
                with torch.no_grad():
                    teacher_logits = self.teacher.head(windows[chunk], teacher_hidden[chunk])
                yield self.student.head(windows[chunk], student_hidden[chunk]), teacher_logits

    @torch.no_grad()
    def _update(self, rate: float, step: int) -> bool:
        """Take Adam's step. A NaN anywhere reaches the vectors' gradients, so only those are checked."""
        vector_gradients = self._mean_vector_gradients()
        for matrix in self.matrices.values():
            if matrix.parameter.grad is not None:
                matrix.update(local_shard(matrix.parameter.grad), rate, step)
        for vector, gradient in zip(self.vectors.values(), vector_gradients, strict=True):
            vector.update(gradient, rate, step)
        return all(gradient.isfinite().all() for gradient in vector_gradients)

    def _mean_vector_gradients(self) -> list[Tensor]:
        """Average the norms' and biases' gradients over the processes. FSDP does so only for the matrices."""
        parameters = [vector.parameter for vector in self.vectors.values()]
        if not parameters:
            return []
        gradients = [torch.zeros_like(vector) if vector.grad is None else vector.grad for vector in parameters]
        lengths = [len(gradient) for gradient in gradients]
        return list(self.group.mean(torch.cat(gradients)).split(lengths))


def _kl_gradient_(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the KL divergence's gradient by the student's logits. It overwrites the teacher's."""
    rows = SOFTMAX_ROWS if student_logits.is_cpu else len(student_logits)
    for student, teacher in zip(student_logits.split(rows), teacher_logits.split(rows), strict=True):
        torch.sub(student.softmax(-1, torch.float32), teacher.softmax(-1, torch.float32), out=teacher)
    return teacher_logits
