"""The compiled token step of the families in formats/families.py. It needs neither torch nor transformers.

The forward pass is written out once, as a Program: phases that follow each other, each of tasks that run in parallel,
each of ops that hold the addresses of the weights and of the activations.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tensorbit.cpu import transformer
from tensorbit.cpu.dots import input_offset
from tensorbit.cpu.integers import empty_records
from tensorbit.cpu.jit import Op
from tensorbit.cpu.kv_cache import Heads, attention_kernel, remember, scratch_floats
from tensorbit.cpu.program import TASKS_PER_THREAD, Program, address, product_op, round_op, task_ranges
from tensorbit.cpu.simd import LANES, aligned_zeros
from tensorbit.cpu.transformer import Elementwise, Norm
from tensorbit.dtypes import DTYPES, PACKABLE, decode
from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import Part, blueprint_of
from tensorbit.formats.store import Store, require_blocks, require_tensors
from tensorbit.pattern import STRIP, TILE, Operand
from tensorbit.runtime.engine import SequenceInput
from tensorbit.runtime.kv_cache import CompiledCache, block_slot, cache_bytes, round_up
from tensorbit.runtime.outliers import LARGE_KEY_BIAS, banded_factors
from tensorbit.runtime.rotary import rotary_tables

BATCH = 64  # tokens per pass over the weights
ATTENTION_TOKENS = 16  # in one task of attention, where the key heads alone make too few tasks
NORM_TOKENS = 8  # the fewest in one task of norming or rounding
Task = list[Op]
Phase = list[Task]
Range = tuple[int, int]


def is_compiled(store: Store) -> bool:
    """Return whether CompiledEngine can run a model."""
    blueprint = blueprint_of(store)
    if blueprint is None or blueprint.obstacle:
        return False
    only_a_head = blueprint.head in store.entries and blueprint.embedding not in store.entries and blueprint.is_tied
    known_types = all(entry.dtype in PACKABLE for entry in store.entries.values() if len(entry.shape) == 2)
    known_names = any(name.startswith(blueprint.prefix) for name in store.entries)
    whole_tiles = all(part.first_row % TILE == 0 for part in blueprint.parts(0).values())
    return known_types and known_names and whole_tiles and not only_a_head


class Activation:
    """An fp32 buffer of [BATCH, width] that all blocks reuse, and its rounded copies for matrices of integers."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.values = aligned_zeros(BATCH * width, np.float32).reshape(BATCH, width)
        self.address = address(self.values)
        self._copies: list[np.ndarray] = []
        self._copy_of: dict[str, dict[tuple[bytes, int], int]] = defaultdict(dict)  # by module, then by rounding

    def rounded(self, layer: Part, matrix: Operand) -> np.ndarray | None:
        """Return the copy that a layer reads, or None if its matrix takes floats.

        Inputs are scaled by a matrix's factors before they are rounded. So the layers of one module, such as q, k
        and v, share a copy only where their factors are the same, and their products want the same offset.
        """
        if not matrix.bits:
            return None
        module = layer.module.rpartition(".")[0]
        by_rounding = self._copy_of[module]
        rounding = np.asarray(matrix.factors).tobytes(), input_offset(matrix.packing)
        index = by_rounding.setdefault(rounding, len(by_rounding))
        if index == len(self._copies):
            self._copies.append(empty_records(BATCH, self.width))
        return self._copies[index]


class CompiledEngine:
    """Feeds the tokens of several sequences through mapped weights. A token's logits do not depend on the others."""

    batch = BATCH
    joins_sequences = True
    in_lockstep = False

    def __init__(self, store: Store, threads: int) -> None:
        self.store = store
        self.threads = threads
        blueprint = blueprint_of(store)
        assert blueprint is not None
        self.blueprint = blueprint
        self.shape = shape = blueprint.shape
        self.context = blueprint.context
        self.vocabulary = shape.vocabulary
        self._require_weights()
        self._epsilon = np.array([blueprint.epsilon], np.float32)
        try:
            self._rotary = rotary_tables(blueprint, BATCH)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise TensorbitError(f"The config.json of {store.path} is not valid ({error!r}). Mend it.") from error

        # The programs hold only addresses, so all that they point into is kept here.
        store.keep_mapped()
        self._vectors: dict[str, np.ndarray] = {}
        self._matrices: dict[str, Operand] = {}
        self._bands: dict[Part, list[Operand]] = {}  # of the layers of integers that follow a norm
        self._embedding = store.encoded(blueprint.embedding)
        self._residual = Activation(shape.hidden)
        self._normed = Activation(shape.hidden)
        self._q = Activation(shape.heads * shape.width)  # attention writes its output over the queries
        self._k = Activation(shape.kv_heads * shape.width)
        self._v = Activation(shape.kv_heads * shape.width)
        self._gate = Activation(shape.inner)  # and then its activation, times up
        self._up = Activation(shape.inner)
        self._logits = Activation(shape.vocabulary)
        self._slots = np.zeros((BATCH, 3), np.int64)  # each token's position, and its cache's address and capacity
        quantized = any(entry.bits for entry in store.entries.values())
        self._kv_itemsizes = [2 if quantized and self._keys_fit_bf16(block) else 4 for block in range(shape.blocks)]

        self._single_token = Program([*self._blocks(1), *self._head(1)], threads)
        self._batch_blocks = Program(self._blocks(BATCH), threads)
        self._batch_head = Program(self._head(BATCH), threads)

    def _require_weights(self) -> None:
        """Check every shape, since the kernels take addresses on trust."""
        entries = self.store.entries
        shapes = self.blueprint.tensors()
        required = [name for name in shapes if not name.endswith(".bias")]
        require_tensors([name for name in required if name not in entries], self.store.path)
        require_blocks(entries, f"{self.blueprint.prefix}layers", self.shape.blocks, self.store.path)
        for name, shape in shapes.items():
            if name in entries and (entries[name].shape != shape or entries[name].transposed):
                raise TensorbitError(
                    f"{name} in {self.store.path} has shape {list(entries[name].shape)}, but the config "
                    f"gives {list(shape)}. Name the right one with --config."
                )

    def _keys_fit_bf16(self, block: int) -> bool:
        """Beside a large bias, as in the first blocks of Qwen2.5, bf16 would keep little of the key itself."""
        keys = self.blueprint.parts(block)["k"]
        return not self._bias(keys) or np.abs(self._vectors[keys.bias]).max() < LARGE_KEY_BIAS

    def _vector(self, name: str, gain: float = 1.0) -> int:
        """Return the address of a norm's weight or of a bias, in fp32 and as the model applies it."""
        if name not in self._vectors:
            values = np.array(decode(self.store.read(name), self.store.entries[name].dtype), np.float32)
            self._vectors[name] = (values + self.blueprint.norm_offset(name)) * np.float32(gain)
        return address(self._vectors[name])

    def _bias(self, layer: Part) -> int:
        """Its address, or 0 if it has none."""
        if not layer.has_bias or layer.bias not in self.store.entries:
            return 0
        return self._vector(layer.bias) + 4 * layer.first_row

    def _matrix(self, layer: Part) -> Operand:
        if layer.weight not in self._matrices:
            self._matrices[layer.weight] = self.store.encoded(layer.weight).operand()
        return self._matrices[layer.weight].from_row(layer.first_row)

    def _split_into_bands(self, layer: Part, norm_weight: np.ndarray) -> None:
        matrix = self._matrix(layer)
        if matrix.bits and layer not in self._bands:
            bands = banded_factors(np.asarray(matrix.factors), norm_weight)
            self._bands[layer] = [matrix._replace(factors=factors) for factors in bands]

    def _terms(self, layer: Part) -> list[Operand]:
        """Return the matrices whose products add up to a layer's. It is one, unless the layer has loud inputs."""
        return self._bands.get(layer) or [self._matrix(layer)]

    def _round(self, layers: list[Part], inputs: Activation, tokens: Range, columns: Range | None = None) -> Task:
        """Round a part of `inputs` for those of these layers that hold integers, once for each copy."""
        columns = columns or (0, inputs.width)
        ops = {}
        for layer in layers:
            for matrix in self._terms(layer):
                rounded = inputs.rounded(layer, matrix)
                if rounded is not None:
                    ops[address(rounded)] = round_op(matrix, tokens, columns, inputs.values, rounded)
        return list(ops.values())

    def _linear(self, layer: Part, rows: Range, inputs: Activation, output: Activation) -> Task:
        """Compute some of a layer's outputs. The residual stream is added to, and any other output is replaced."""
        task = []
        for index, matrix in enumerate(self._terms(layer)):
            add = output is self._residual or index > 0
            task.append(product_op(matrix, rows, inputs.values, output.values, add, inputs.rounded(layer, matrix)))
        if bias := self._bias(layer):
            task.append(transformer.bias.op(Elementwise(*rows, bias, output.address, output.width)))
        return task

    def _linears(self, inputs: Activation, outputs: dict[Part, Activation]) -> Phase:
        """Cut layers that share an input into tasks, as if their matrices were stacked."""
        heights = {layer: round_up(output.width, LANES) for layer, output in outputs.items()}
        phase = []
        for first, last in task_ranges(sum(heights.values()), self.threads):
            task = []
            offset = 0  # of this layer in the stack
            for layer, output in outputs.items():
                if first < offset + heights[layer] and last > offset:
                    rows = max(first - offset, 0), min(last - offset, output.width)
                    task += self._linear(layer, rows, inputs, output)
                offset += heights[layer]
            phase.append(task)
        return phase

    def _norm(self, norm: Part, tokens: int, readers: list[Part]) -> Phase:
        """Apply RMSNorm to the residual stream, and round the result for the layers that read it."""
        self._vector(norm.weight)
        for layer in readers:
            self._split_into_bands(layer, self._vectors[norm.weight])
        phase = []
        for token_range in task_ranges(tokens, self.threads, NORM_TOKENS):
            fields = self._norm_fields(norm, token_range, self._residual, self._normed)
            phase.append([transformer.norm.op(fields), *self._round(readers, self._normed, token_range)])
        return phase

    def _norm_fields(self, norm: Part, tokens: Range, source: Activation, target: Activation) -> Norm:
        weight = self._vector(norm.weight)
        return Norm(*tokens, source.address, weight, target.address, self.shape.hidden, address(self._epsilon))

    def _add_to_residual(self, layer: Part, inputs: Activation, norm: Part | None, tokens: int) -> Iterator[Phase]:
        """Add a layer's output, after a `norm` of its own if it has one."""
        if norm is None:
            yield self._linears(inputs, {layer: self._residual})
            return
        yield self._linears(inputs, {layer: self._normed})
        yield [
            [transformer.add_norm.op(self._norm_fields(norm, token_range, self._normed, self._residual))]
            for token_range in task_ranges(tokens, self.threads, NORM_TOKENS)
        ]

    def _blocks(self, tokens: int) -> Iterator[Phase]:
        for block in range(self.shape.blocks):
            parts = self.blueprint.parts(block)
            yield from self._attention(block, parts, tokens)
            yield from self._mlp(parts, tokens)

    def _attention(self, block: int, parts: dict[str, Part], tokens: int) -> Iterator[Phase]:
        projections = {parts["q"]: self._q, parts["k"]: self._k, parts["v"]: self._v}
        o_proj = parts["o"]
        yield self._norm(parts["attention_norm"], tokens, list(projections))
        yield self._linears(self._normed, projections)

        # A task can round its own output only if the queries of one key head fill whole strips.
        group_width = self.shape.heads // self.shape.kv_heads * self.shape.width
        whole_strips = group_width % STRIP == 0
        store_kv: Phase = []
        attend: Phase = []
        task_tokens = tokens if self.shape.kv_heads >= TASKS_PER_THREAD * self.threads else ATTENTION_TOKENS
        for first in reversed(range(0, tokens, task_tokens)):  # later tokens take longer
            token_range = first, min(first + task_tokens, tokens)
            for head in range(self.shape.kv_heads):
                operands = self._attention_operands(block, parts, head, token_range)
                task: Task = [attention_kernel(operands.size).op(operands)]
                if whole_strips:
                    task += self._round([o_proj], self._q, token_range, (head * group_width, (head + 1) * group_width))
                store_kv.append([remember.op(operands)])
                attend.append(task)
        if tokens <= task_tokens:  # a head then needs nothing of other tasks
            yield [storing + attending for storing, attending in zip(store_kv, attend, strict=True)]
        else:
            yield store_kv
            yield attend
        if not whole_strips:
            rounding = [
                self._round([o_proj], self._q, token_range)
                for token_range in task_ranges(tokens, self.threads, NORM_TOKENS)
            ]
            yield [task for task in rounding if task]
        yield from self._add_to_residual(o_proj, self._q, parts.get("attention_output_norm"), tokens)

    def _attention_operands(self, block: int, parts: dict[str, Part], head: int, tokens: Range) -> Heads:
        # The kernel divides the scores by the root of a head's width. Any other scale goes into the queries' norm.
        scale_key = self.blueprint.family.query_scale_key
        query_gain = math.sqrt(self.shape.width / self.blueprint.config[scale_key]) if scale_key else 1.0
        return Heads(
            first=head,
            last=head + 1,
            first_token=tokens[0],
            last_token=tokens[1],
            q=self._q.address,
            k=self._k.address,
            v=self._v.address,
            angles=address(self._rotary[block].values),
            rotated=self._rotary[block].width,
            q_norm=self._vector(parts["q_norm"].weight, query_gain) if "q_norm" in parts else 0,
            k_norm=self._vector(parts["k_norm"].weight) if "k_norm" in parts else 0,
            heads=self.shape.heads,
            kv_heads=self.shape.kv_heads,
            width=self.shape.width,
            slot=block_slot(self._kv_itemsizes, block) * self.shape.kv_heads,
            size=self._kv_itemsizes[block],
            window=self.blueprint.windows[block],
            places=address(self._slots),
            epsilon=address(self._epsilon),
        )

    def _mlp(self, parts: dict[str, Part], tokens: int) -> Iterator[Phase]:
        gate, up, down = parts["gate"], parts["up"], parts["down"]
        activate = transformer.GATES[self.blueprint.activation]
        yield self._norm(parts["mlp_norm"], tokens, [gate, up])
        yield [
            [
                *self._linear(gate, rows, self._normed, self._gate),
                *self._linear(up, rows, self._normed, self._up),
                activate.op(Elementwise(*rows, self._up.address, self._gate.address, self.shape.inner)),
                *self._round([down], self._gate, (0, tokens), rows),
            ]
            for rows in task_ranges(self.shape.inner, self.threads, STRIP)
        ]
        yield from self._add_to_residual(down, self._gate, parts.get("mlp_output_norm"), tokens)

    def _head(self, tokens: int) -> Iterator[Phase]:
        blueprint = self.blueprint
        weight = blueprint.head if blueprint.has_own_head else blueprint.embedding
        layer = Part(weight.removesuffix(".weight"), self.shape.vocabulary)
        yield self._norm(blueprint.final_norm, tokens, [layer])
        yield self._linears(self._normed, {layer: self._logits})

    def cache_size(self, capacity: int) -> int:
        return cache_bytes(self.shape, self._kv_itemsizes, capacity)

    def cache(self, capacity: int, donor: CompiledCache | None = None, count: int = 0) -> CompiledCache:
        cache = CompiledCache(self.shape, self._kv_itemsizes, capacity)
        if donor and count:
            cache.copy_prefix(donor, count)
        return cache

    def most_guesses(self, length: int) -> int:
        """A guess must not carry a text past LongRoPE's short context, which would change its keys too early."""
        short_context = self._rotary[0].short_context
        return BATCH if length > short_context else int(min(BATCH, short_context - length))

    def step(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
        for cache, new_tokens, _ in feeds:
            is_long = len(cache.tokens) + len(new_tokens) > self._rotary[0].short_context
            if is_long != cache.is_long:
                self._refill(cache, is_long)
        return self._feed(feeds)

    def _refill(self, cache: CompiledCache, is_long: bool) -> None:
        """Under LongRoPE, every key changes when a text passes the original context."""
        known = cache.tokens
        cache.tokens = []
        cache.is_long = is_long
        for start in range(0, len(known), BATCH):
            self._feed([SequenceInput(cache, known[start : start + BATCH], 0)])

    def _feed(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
        tokens: list[int] = []
        slots: list[tuple[int, int, int]] = []
        logit_rows: list[int] = []
        for cache, new_tokens, logits_to_keep in feeds:
            start = len(cache.tokens)
            if not 0 < len(new_tokens) <= cache.capacity - start:
                raise ValueError("the tokens do not fit their cache")
            tokens += new_tokens
            slots += [(start + index, cache.address, cache.capacity) for index in range(len(new_tokens))]
            logit_rows += range(len(tokens) - logits_to_keep, len(tokens))
        self._slots[: len(tokens)] = slots
        self._embed(tokens)
        is_long = np.array([feed.cache.is_long for feed in feeds for _ in feed.tokens])
        for table in set(self._rotary):
            table.fill(self._slots[: len(tokens), 0], is_long)

        scratch = scratch_floats(self.shape.width, max(feed.cache.capacity for feed in feeds))
        if len(tokens) == 1:
            self._single_token.run(1, scratch)
        else:
            self._batch_blocks.run(len(tokens), scratch)
            if logit_rows:
                self._residual.values[: len(logit_rows)] = self._residual.values[logit_rows]
                self._batch_head.run(len(logit_rows))

        for feed in feeds:
            feed.cache.tokens += feed.tokens
        ends = accumulate(feed.logits_to_keep for feed in feeds)
        return [self._logits.values[end - feed.logits_to_keep : end] for feed, end in zip(feeds, ends, strict=True)]

    def _embed(self, tokens: Sequence[int]) -> None:
        dtype = self.store.entries[self.blueprint.embedding].dtype
        for row, token in enumerate(tokens):
            stored = self._embedding.rows(token, token + 1)[0]
            self._residual.values[row] = decode(stored.view(DTYPES[dtype].numpy), dtype)
        if self.blueprint.family.scales_embedding:
            self._residual.values[: len(tokens)] *= np.float32(math.sqrt(self.shape.hidden))
