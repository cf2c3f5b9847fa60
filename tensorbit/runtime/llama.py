"""The compiled token step of the Llama family. It needs neither torch nor transformers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensorbit.cpu.integers import empty_records
from tensorbit.cpu.kv_cache import Heads, scratch_floats
from tensorbit.cpu.program import ATTEND, BIAS, GATE, NORM, REMEMBER, Op, Program, address, product_op, round_op, spans
from tensorbit.cpu.simd import LANES
from tensorbit.cpu.transformer import Elementwise, Norm
from tensorbit.dtypes import DTYPES, PACKABLE, decode
from tensorbit.errors import TensorbitError
from tensorbit.formats.llama import DEFAULTS, EMBEDDING, HEAD, Shape
from tensorbit.formats.store import Store, require_blocks, require_tensors
from tensorbit.pattern import SPAN, Operand, ceil_div
from tensorbit.runtime.engine import Feed
from tensorbit.runtime.kv_cache import KeysAndValues, cache_bytes
from tensorbit.runtime.rope import SCALINGS, frequencies, rope_settings

BATCH = 64  # tokens per pass over the weights
TASK_TOKENS = 16  # in one task of attention
Phase = list[list[Op]]
Range = tuple[int, int]


def is_compiled(store: Store) -> bool:
    config = store.json("config.json")
    if str(config.get("model_type")) not in DEFAULTS or config.get("hidden_act", "silu") != "silu":
        return False
    rope = rope_settings(config)
    stored = all(entry.dtype in PACKABLE for entry in store.entries.values() if len(entry.shape) == 2)
    named = any(name.startswith("model.") for name in store.entries)
    return stored and named and rope["rope_type"] in SCALINGS and rope["partial_rotary_factor"] == 1


def _windows(config: dict[str, Any], blocks: int) -> list[int]:
    """Each block's sliding window, or 0."""
    mistral, kinds = config["model_type"] == "mistral", config.get("layer_types")
    if config["model_type"] == "llama" or not (mistral or config.get("use_sliding_window")):
        return [0] * blocks
    first = 0 if mistral else config["max_window_layers"]
    sliding = [kinds[i] == "sliding_attention" if kinds else i >= first for i in range(blocks)]
    return [int(config["sliding_window"] or 0) * slides for slides in sliding]


class CompiledEngine:
    """Feeds the tokens of several sequences through mapped weights. A token's logits do not depend on the others."""

    batch = BATCH

    def __init__(self, store: Store, threads: int) -> None:
        self.store, self.threads = store, threads
        config = store.json("config.json")
        config = {**DEFAULTS[config["model_type"]], **config}
        self._head_norms = config["model_type"] == "qwen3"
        try:
            self.shape = shape = Shape.of(config)
            self.context, self.vocabulary = int(config["max_position_embeddings"]), shape.vocabulary
            self._require_weights(config)
            self._windows = _windows(config, shape.blocks)
            self._frequencies, self._gain = frequencies(rope_settings(config), shape.width, self.context)
            epsilon = float(config.get("rms_norm_eps", 1e-6))
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise TensorbitError(f"The config.json of {store.path} is not valid ({error!r}). Mend it.") from error
        store.keep_mapped()
        self._held: dict[str, Any] = {}  # the programs point into these
        self._rounded: dict[int, list[np.ndarray]] = {}
        self._factors: dict[tuple[int, str], dict[bytes, int]] = {}
        self._size = 2 if any(entry.bits for entry in store.entries.values()) else 4  # of a number in the KV cache
        self._table = store.encoded(EMBEDDING)
        queries, keys = shape.heads * shape.width, shape.kv_heads * shape.width
        self._x, self._normed, self._q, self._k, self._v, self._gates, self._ups, self._angles = (
            np.zeros((BATCH, width), np.float32)
            for width in (shape.hidden, shape.hidden, queries, keys, keys, shape.inner, shape.inner, shape.width)
        )
        self._logits, self._places = np.zeros((BATCH, shape.vocabulary), np.float32), np.zeros((BATCH, 3), np.int64)
        self._step = Program([*self._blocks(1), *self._head(1)], threads, epsilon)
        self._batch = Program(self._blocks(BATCH), threads, epsilon)
        self._finish = Program(self._head(BATCH), threads, epsilon)

    def _require_weights(self, config: dict[str, Any]) -> None:
        """The kernels take addresses on trust, so every shape is checked here."""
        entries, wanted = self.store.entries, self.shape.tensors(self._head_norms)
        if HEAD in entries or not config.get("tie_word_embeddings"):
            wanted[HEAD] = wanted[EMBEDDING]
        require_tensors([name for name in wanted if name not in entries], self.store.path)
        require_blocks(entries, "model.layers", self.shape.blocks, self.store.path)
        wanted |= {bias: size[:1] for name, size in wanted.items() if (bias := f"{name[:-6]}bias") in entries}
        for name, size in wanted.items():
            if entries[name].shape != size or entries[name].transposed:
                raise TensorbitError(
                    f"{name} in {self.store.path} has shape {list(entries[name].shape)}, but the config "
                    f"gives {list(size)}. Name the right one with --config."
                )

    def _vector(self, name: str) -> int:
        if name not in self._held and name in self.store.entries:
            values = decode(self.store.read(name), self.store.entries[name].dtype)
            self._held[name] = np.array(values, np.float32)
        return address(self._held.get(name))

    def _matrix(self, name: str) -> Operand:
        if name not in self._held:
            self._held[name] = self.store.encoded(name).operand()
        return self._held[name]

    def _records(self, name: str, x: np.ndarray) -> np.ndarray | None:
        """Where x lies rounded for a matrix of integers. Matrices with the same factors share the place."""
        if not (matrix := self._matrix(f"{name}.weight")).bits:
            return None
        places = self._rounded.setdefault(id(x), [])
        kinds = self._factors.setdefault((id(x), name.rpartition(".")[0]), {})
        index = kinds.setdefault(np.asarray(matrix.factors).tobytes(), len(kinds))
        places += [empty_records(*x.shape)] * (index == len(places))
        return places[index]

    def _rounding(self, names: list[str], x: np.ndarray, tokens: Range, columns: Range | None = None) -> list[Op]:
        """What readies a part of x for these matrices."""
        ops = {
            address(records): round_op(self._matrix(f"{name}.weight"), tokens, columns or (0, x.shape[1]), x, records)
            for name in names
            if (records := self._records(name, x)) is not None
        }
        return list(ops.values())

    def _linear(self, name: str, rows: Range, x: np.ndarray, out: np.ndarray) -> list[Op]:
        ops = [product_op(self._matrix(f"{name}.weight"), rows, x, out, out is self._x, self._records(name, x))]
        if bias := self._vector(f"{name}.bias"):
            ops.append((BIAS, *Elementwise(*rows, bias, address(out), out.shape[1])))
        return ops

    def _linears(self, x: np.ndarray, outputs: dict[str, np.ndarray]) -> Phase:
        """Matrices with one input, cut into tasks as if they were stacked."""
        padded = [ceil_div(out.shape[1], LANES) * LANES for out in outputs.values()]
        phase = []
        for first, last in spans(sum(padded), self.threads):
            task = []
            for (name, out), size in zip(outputs.items(), padded, strict=True):
                if first < size and last > 0:
                    task += self._linear(name, (max(first, 0), min(last, out.shape[1])), x, out)
                first, last = first - size, last - size
            phase.append(task)
        return phase

    def _norm(self, name: str, tokens: int, readers: list[str]) -> Phase:
        operands = address(self._x), self._vector(f"{name}.weight"), address(self._normed), self.shape.hidden
        return [
            [(NORM, *Norm(*span, *operands)), *self._rounding(readers, self._normed, span)]
            for span in spans(tokens, self.threads, 8)
        ]

    def _blocks(self, tokens: int) -> Iterator[Phase]:
        for block in range(self.shape.blocks):
            yield from self._attention(block, tokens)
            yield from self._mlp(f"model.layers.{block}", tokens)

    def _attention(self, block: int, tokens: int) -> Iterator[Phase]:
        shape, name = self.shape, f"model.layers.{block}.self_attn"
        projections = {f"{name}.q_proj": self._q, f"{name}.k_proj": self._k, f"{name}.v_proj": self._v}
        yield self._norm(f"model.layers.{block}.input_layernorm", tokens, list(projections))
        yield self._linears(self._normed, projections)
        buffers = [address(array) for array in (self._q, self._k, self._v, self._angles)]
        buffers += [self._vector(f"{name}.{key}_norm.weight") if self._head_norms else 0 for key in "qk"]
        sizes = shape.heads, shape.kv_heads, shape.width, block * shape.kv_heads, self._size, self._windows[block]
        columns, readers = shape.heads // shape.kv_heads * shape.width, [f"{name}.o_proj"]
        remembering: Phase = []
        attending: Phase = []
        for first in reversed(range(0, tokens, TASK_TOKENS)):  # later tokens take longer
            for head in range(shape.kv_heads):
                span, own = (first, min(first + TASK_TOKENS, tokens)), (head * columns, (head + 1) * columns)
                heads = Heads(head, head + 1, *span, *buffers, *sizes)  # type: ignore[call-arg]
                rounding = [] if columns % SPAN else self._rounding(readers, self._q, span, own)
                remembering.append([(REMEMBER, *heads)])
                attending.append([(ATTEND, *heads), *rounding])
        if tokens == 1:  # a head then needs nothing of other tasks
            yield [[*before, *after] for before, after in zip(remembering, attending, strict=True)]
        else:
            yield from (remembering, attending)
        if columns % SPAN:
            yield [ops for span in spans(tokens, self.threads, 8) if (ops := self._rounding(readers, self._q, span))]
        yield self._linears(self._q, {readers[0]: self._x})

    def _mlp(self, name: str, tokens: int) -> Iterator[Phase]:
        gate, up, down = (f"{name}.mlp.{key}_proj" for key in ("gate", "up", "down"))
        yield self._norm(f"{name}.post_attention_layernorm", tokens, [gate, up])
        yield [
            [
                *self._linear(gate, rows, self._normed, self._gates),
                *self._linear(up, rows, self._normed, self._ups),
                (GATE, *Elementwise(*rows, address(self._ups), address(self._gates), self.shape.inner)),
                *self._rounding([down], self._gates, (0, tokens), rows),
            ]
            for rows in spans(self.shape.inner, self.threads, SPAN)
        ]
        yield self._linears(self._gates, {down: self._x})

    def _head(self, tokens: int) -> Iterator[Phase]:
        name = (HEAD if HEAD in self.store.entries else EMBEDDING).removesuffix(".weight")
        yield self._norm("model.norm", tokens, [name])
        yield self._linears(self._normed, {name: self._logits})

    def cache_size(self, capacity: int) -> int:
        return cache_bytes(self.shape, self._size, capacity)

    def cache(self, capacity: int, donor: KeysAndValues | None = None, count: int = 0) -> KeysAndValues:
        cache = KeysAndValues(self.shape, self._size, capacity)
        if donor and count:
            cache.copy(donor, count)
        return cache

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        tokens, rows, places = list[int](), list[int](), list[tuple[int, int, int]]()
        for cache, own, wanted in feeds:
            if not 0 < len(own) <= cache.capacity - len(cache.tokens):
                raise ValueError("the tokens do not fit their cache")
            tokens += own
            rows += range(len(tokens) - wanted, len(tokens))
            places += [(len(cache.tokens) + index, cache.address, cache.capacity) for index in range(len(own))]
        self._places[: len(tokens)] = places
        self._embed(tokens)
        scratch = scratch_floats(self.shape.width, max(feed.cache.capacity for feed in feeds))
        (self._step if len(tokens) == 1 else self._batch).run(len(tokens), address(self._places), scratch)
        if len(tokens) > 1 and rows:
            self._x[: len(rows)] = self._x[rows]
            self._finish.run(len(rows))
        for feed in feeds:
            feed.cache.tokens += feed.tokens
        ends = accumulate(feed.wanted for feed in feeds)
        return [self._logits[end - feed.wanted : end] for feed, end in zip(feeds, ends, strict=True)]

    def _embed(self, tokens: Sequence[int]) -> None:
        dtype, half = self.store.entries[EMBEDDING].dtype, self.shape.width // 2
        for row, token in enumerate(tokens):
            self._x[row] = decode(self._table.rows(token, token + 1)[0].view(DTYPES[dtype].numpy), dtype)
        angles = self._places[: len(tokens), :1].astype(np.float32) * self._frequencies
        self._angles[: len(tokens), :half] = np.cos(angles) * self._gain
        self._angles[: len(tokens), half:] = np.sin(angles) * self._gain
