"""The compiled token step of the Llama family. It needs neither torch nor transformers.

The forward pass is written out once, as a Program: phases that follow each other, each of tasks that run in parallel,
each of ops that hold the addresses of the weights and of the activations.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from tensorbit.cpu import transformer
from tensorbit.cpu.integers import empty_records
from tensorbit.cpu.jit import Op
from tensorbit.cpu.kv_cache import Heads, attention_kernel, remember, scratch_floats
from tensorbit.cpu.program import Program, address, product_op, round_op, task_ranges
from tensorbit.cpu.simd import LANES, aligned_zeros
from tensorbit.cpu.transformer import Elementwise, Norm
from tensorbit.dtypes import DTYPES, PACKABLE, decode
from tensorbit.errors import TensorbitError
from tensorbit.formats.llama import DEFAULTS, EMBEDDING, HEAD, Shape, has_bias, sliding_windows
from tensorbit.formats.rope import SCALINGS, frequencies, rope_settings
from tensorbit.formats.store import Store, require_blocks, require_tensors
from tensorbit.pattern import STRIP, Operand
from tensorbit.runtime.engine import SequenceInput
from tensorbit.runtime.kv_cache import CompiledCache, block_slot, cache_bytes, round_up
from tensorbit.runtime.outliers import LARGE_KEY_BIAS, banded_factors

BATCH = 64  # tokens per pass over the weights
ATTENTION_TOKENS = 16  # in one task of attention
NORM_TOKENS = 8  # the fewest in one task of norming or rounding
Task = list[Op]
Phase = list[Task]
Range = tuple[int, int]


def is_compiled(store: Store) -> bool:
    """Return whether CompiledEngine can run a model."""
    config = store.json("config.json")
    if str(config.get("model_type")) not in DEFAULTS or config.get("hidden_act", "silu") != "silu":
        return False
    only_a_head = HEAD in store.entries and EMBEDDING not in store.entries and config.get("tie_word_embeddings")
    if not config.get("is_causal", True) or only_a_head:
        return False
    rope = rope_settings(config)
    known_types = all(entry.dtype in PACKABLE for entry in store.entries.values() if len(entry.shape) == 2)
    known_names = any(name.startswith("model.") for name in store.entries)
    return known_types and known_names and rope["rope_type"] in SCALINGS and rope["partial_rotary_factor"] == 1


class Activation:
    """An fp32 buffer of [BATCH, width] that all blocks reuse, and its rounded copies for matrices of integers."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.values = aligned_zeros(BATCH * width, np.float32).reshape(BATCH, width)
        self.address = address(self.values)
        self._copies: list[np.ndarray] = []
        self._copy_of: dict[str, dict[bytes, int]] = defaultdict(dict)  # by module, then by factors

    def rounded(self, layer: str, matrix: Operand) -> np.ndarray | None:
        """Return the copy that a layer reads, or None if its matrix takes floats.

        Inputs are scaled by a matrix's factors before they are rounded. So the layers of one module, such as q, k
        and v, share a copy only where their factors are the same.
        """
        if not matrix.bits:
            return None
        module = layer.rpartition(".")[0]
        by_factors = self._copy_of[module]
        index = by_factors.setdefault(np.asarray(matrix.factors).tobytes(), len(by_factors))
        if index == len(self._copies):
            self._copies.append(empty_records(BATCH, self.width))
        return self._copies[index]


class CompiledEngine:
    """Feeds the tokens of several sequences through mapped weights. A token's logits do not depend on the others."""

    batch = BATCH

    joins_sequences = True

    def __init__(self, store: Store, threads: int) -> None:
        self.store = store
        self.threads = threads
        config = store.json("config.json")
        config = DEFAULTS[config["model_type"]] | config
        self._config = config
        self._head_norms = config["model_type"] == "qwen3"
        try:
            self.shape = shape = Shape.of(config)
            self.context = int(config["max_position_embeddings"])
            self.vocabulary = shape.vocabulary
            self._require_weights(tied=bool(config.get("tie_word_embeddings")))
            self._windows = sliding_windows(config, shape.blocks)
            self._frequencies, self._rope_gain = frequencies(rope_settings(config), shape.width, self.context)
            self._epsilon = np.array([float(config.get("rms_norm_eps", 1e-6))], np.float32)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise TensorbitError(f"The config.json of {store.path} is not valid ({error!r}). Mend it.") from error

        # The programs hold only addresses, so all that they point into is kept here.
        store.keep_mapped()
        self._vectors: dict[str, np.ndarray] = {}
        self._matrices: dict[str, Operand] = {}
        self._bands: dict[str, list[Operand]] = {}  # of the layers of integers that follow a norm
        self._embedding = store.encoded(EMBEDDING)
        self._residual = Activation(shape.hidden)
        self._normed = Activation(shape.hidden)
        self._q = Activation(shape.heads * shape.width)  # attention writes its output over the queries
        self._k = Activation(shape.kv_heads * shape.width)
        self._v = Activation(shape.kv_heads * shape.width)
        self._gate = Activation(shape.inner)  # and then silu(gate) * up
        self._up = Activation(shape.inner)
        self._logits = Activation(shape.vocabulary)
        self._cos_sin = np.zeros((BATCH, shape.width), np.float32)
        self._slots = np.zeros((BATCH, 3), np.int64)  # each token's position, and its cache's address and capacity
        quantized = any(entry.bits for entry in store.entries.values())
        self._kv_itemsizes = [2 if quantized and self._keys_fit_bf16(block) else 4 for block in range(shape.blocks)]

        self._single_token = Program([*self._blocks(1), *self._head(1)], threads)
        self._batch_blocks = Program(self._blocks(BATCH), threads)
        self._batch_head = Program(self._head(BATCH), threads)

    def _require_weights(self, tied: bool) -> None:
        """Check every shape, since the kernels take addresses on trust."""
        entries = self.store.entries
        shapes = self.shape.tensors(self._head_norms)
        if HEAD in entries or not tied:
            shapes[HEAD] = shapes[EMBEDDING]
        require_tensors([name for name in shapes if name not in entries], self.store.path)
        require_blocks(entries, "model.layers", self.shape.blocks, self.store.path)
        for name, shape in list(shapes.items()):
            bias = name.removesuffix("weight") + "bias"
            if bias in entries:
                shapes[bias] = (shape[0],)
        for name, shape in shapes.items():
            if entries[name].shape != shape or entries[name].transposed:
                raise TensorbitError(
                    f"{name} in {self.store.path} has shape {list(entries[name].shape)}, but the config "
                    f"gives {list(shape)}. Name the right one with --config."
                )

    def _keys_fit_bf16(self, block: int) -> bool:
        """Beside a large bias, as in the first blocks of Qwen2.5, bf16 would keep little of the key itself."""
        name = f"model.layers.{block}.self_attn.k_proj.bias"
        return not self._vector(name) or np.abs(self._vectors[name]).max() < LARGE_KEY_BIAS

    def _vector(self, name: str) -> int:
        """Return the address of a norm's weight or of a bias in fp32, or 0 if the model has none."""
        layer, _, kind = name.rpartition(".")
        is_ignored = kind == "bias" and not has_bias(self._config, layer.rpartition(".")[2])
        if name not in self.store.entries or is_ignored:
            return 0
        if name not in self._vectors:
            values = decode(self.store.read(name), self.store.entries[name].dtype)
            self._vectors[name] = np.array(values, np.float32)
        return address(self._vectors[name])

    def _matrix(self, name: str) -> Operand:
        if name not in self._matrices:
            self._matrices[name] = self.store.encoded(name).operand()
        return self._matrices[name]

    def _split_into_bands(self, layer: str, norm_weight: np.ndarray) -> None:
        matrix = self._matrix(f"{layer}.weight")
        if matrix.bits and layer not in self._bands:
            bands = banded_factors(np.asarray(matrix.factors), norm_weight)
            self._bands[layer] = [matrix._replace(factors=factors) for factors in bands]

    def _terms(self, layer: str) -> list[Operand]:
        """Return the matrices whose products add up to a layer's. It is one, unless the layer has loud inputs."""
        return self._bands.get(layer) or [self._matrix(f"{layer}.weight")]

    def _round(self, layers: list[str], inputs: Activation, tokens: Range, columns: Range | None = None) -> Task:
        """Round a part of `inputs` for those of these layers that hold integers, once for each copy."""
        columns = columns or (0, inputs.width)
        ops = {}
        for layer in layers:
            for matrix in self._terms(layer):
                rounded = inputs.rounded(layer, matrix)
                if rounded is not None:
                    ops[address(rounded)] = round_op(matrix, tokens, columns, inputs.values, rounded)
        return list(ops.values())

    def _linear(self, layer: str, rows: Range, inputs: Activation, output: Activation) -> Task:
        """Compute some of a layer's outputs. The residual stream is added to, and any other output is replaced."""
        task = []
        for index, matrix in enumerate(self._terms(layer)):
            add = output is self._residual or index > 0
            task.append(product_op(matrix, rows, inputs.values, output.values, add, inputs.rounded(layer, matrix)))
        if bias := self._vector(f"{layer}.bias"):
            task.append(transformer.bias.op(Elementwise(*rows, bias, output.address, output.width)))
        return task

    def _linears(self, inputs: Activation, outputs: dict[str, Activation]) -> Phase:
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

    def _norm(self, name: str, tokens: int, readers: list[str]) -> Phase:
        """Apply RMSNorm to the residual stream, and round the result for the layers that read it."""
        weight = self._vector(f"{name}.weight")
        for layer in readers:
            self._split_into_bands(layer, self._vectors[f"{name}.weight"])
        phase = []
        for token_range in task_ranges(tokens, self.threads, NORM_TOKENS):
            norm = Norm(
                *token_range,
                source=self._residual.address,
                weight=weight,
                target=self._normed.address,
                width=self.shape.hidden,
                epsilon=address(self._epsilon),
            )
            phase.append([transformer.norm.op(norm), *self._round(readers, self._normed, token_range)])
        return phase

    def _blocks(self, tokens: int) -> Iterator[Phase]:
        for block in range(self.shape.blocks):
            yield from self._attention(block, tokens)
            yield from self._mlp(block, tokens)

    def _attention(self, block: int, tokens: int) -> Iterator[Phase]:
        name = f"model.layers.{block}.self_attn"
        projections = {f"{name}.q_proj": self._q, f"{name}.k_proj": self._k, f"{name}.v_proj": self._v}
        o_proj = f"{name}.o_proj"
        yield self._norm(f"model.layers.{block}.input_layernorm", tokens, list(projections))
        yield self._linears(self._normed, projections)

        # A task can round its own output only if the queries of one key head fill whole strips.
        group_width = self.shape.heads // self.shape.kv_heads * self.shape.width
        whole_strips = group_width % STRIP == 0
        store_kv: Phase = []
        attend: Phase = []
        for first in reversed(range(0, tokens, ATTENTION_TOKENS)):  # later tokens take longer
            token_range = first, min(first + ATTENTION_TOKENS, tokens)
            for head in range(self.shape.kv_heads):
                operands = self._attention_operands(block, head, token_range)
                task: Task = [attention_kernel(operands.size).op(operands)]
                if whole_strips:
                    task += self._round([o_proj], self._q, token_range, (head * group_width, (head + 1) * group_width))
                store_kv.append([remember.op(operands)])
                attend.append(task)
        if tokens == 1:  # a head then needs nothing of other tasks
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
        yield self._linears(self._q, {o_proj: self._residual})

    def _attention_operands(self, block: int, head: int, tokens: Range) -> Heads:
        name = f"model.layers.{block}.self_attn"
        return Heads(
            first=head,
            last=head + 1,
            first_token=tokens[0],
            last_token=tokens[1],
            q=self._q.address,
            k=self._k.address,
            v=self._v.address,
            angles=address(self._cos_sin),
            q_norm=self._vector(f"{name}.q_norm.weight") if self._head_norms else 0,
            k_norm=self._vector(f"{name}.k_norm.weight") if self._head_norms else 0,
            heads=self.shape.heads,
            kv_heads=self.shape.kv_heads,
            width=self.shape.width,
            slot=block_slot(self._kv_itemsizes, block) * self.shape.kv_heads,
            size=self._kv_itemsizes[block],
            window=self._windows[block],
            places=address(self._slots),
            epsilon=address(self._epsilon),
        )

    def _mlp(self, block: int, tokens: int) -> Iterator[Phase]:
        name = f"model.layers.{block}"
        gate, up, down = (f"{name}.mlp.{key}_proj" for key in ("gate", "up", "down"))
        yield self._norm(f"{name}.post_attention_layernorm", tokens, [gate, up])
        yield [
            [
                *self._linear(gate, rows, self._normed, self._gate),
                *self._linear(up, rows, self._normed, self._up),
                transformer.gate.op(Elementwise(*rows, self._up.address, self._gate.address, self.shape.inner)),
                *self._round([down], self._gate, (0, tokens), rows),
            ]
            for rows in task_ranges(self.shape.inner, self.threads, STRIP)
        ]
        yield self._linears(self._gate, {down: self._residual})

    def _head(self, tokens: int) -> Iterator[Phase]:
        weight = HEAD if HEAD in self.store.entries else EMBEDDING
        layer = weight.removesuffix(".weight")
        yield self._norm("model.norm", tokens, [layer])
        yield self._linears(self._normed, {layer: self._logits})

    def cache_size(self, capacity: int) -> int:
        return cache_bytes(self.shape, self._kv_itemsizes, capacity)

    def cache(self, capacity: int, donor: CompiledCache | None = None, count: int = 0) -> CompiledCache:
        cache = CompiledCache(self.shape, self._kv_itemsizes, capacity)
        if donor and count:
            cache.copy_prefix(donor, count)
        return cache

    def step(self, feeds: Sequence[SequenceInput]) -> list[np.ndarray]:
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
        """Fill in each token's embedding, and the rotary table of its position."""
        dtype = self.store.entries[EMBEDDING].dtype
        for row, token in enumerate(tokens):
            stored = self._embedding.rows(token, token + 1)[0]
            self._residual.values[row] = decode(stored.view(DTYPES[dtype].numpy), dtype)
        positions = self._slots[: len(tokens), 0, None].astype(np.float32)
        angles = positions * self._frequencies
        half = self.shape.width // 2
        self._cos_sin[: len(tokens), :half] = np.cos(angles) * self._rope_gain
        self._cos_sin[: len(tokens), half:] = np.sin(angles) * self._rope_gain
