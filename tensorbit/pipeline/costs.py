"""What a job of each stage takes, estimated from the model's size. resources.py turns that into requests."""

from dataclasses import dataclass, replace

from tensorbit.compress.distill import schedule
from tensorbit.compress.strategies import FISHER_TOKENS, GRADIENT_TOKENS, strategy_of
from tensorbit.data.broad_text import OWN_SHARE
from tensorbit.number_formats import SOURCE_BITS
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.pipeline.graph import PLAN_ROLE, Graph, Job
from tensorbit.pipeline.texts import CALIBRATION, TextRequest
from tensorbit.provenance import Compression, PeerIdentity
from tensorbit.recipe import Recipe
from tensorbit.rounding_sweep import CHUNK
from tensorbit.targets import ONNX

# Generating reads all weights and the KV cache at each step. On a small card, a step serves few windows.
SAMPLED_ROWS = 12
PROBE_STEPS = 1000
REARRANGE_PASSES = 2
STATISTICS_PASSES = 3
ROUNDING_PASSES = 0.5
WIDEST_BITS = 8  # that a goal chooses
# For each weight of a matrix, besides the values.
POSITION_BITS = 1
SCALE_BITS = 0.25


@dataclass(frozen=True)
class Cost:
    memory: float = 0.0  # bytes, beyond one block and the tables
    disk: float = 0.0  # bytes that it writes
    token_passes: float = 0.0  # its work, as tokens that pass through the model
    decoding_steps: float = 0.0
    threaded: bool = False
    devices: int = 0  # the GPUs that it takes where there are some


@dataclass(frozen=True)
class Workload:
    """A run's sizes: in bytes, unless named otherwise."""

    graph: Graph
    recipe: Recipe
    weights: int
    tables: float  # the embedding and the head
    stored_tables: float  # less a head that only repeats the embedding
    source_bits: int  # of a weight
    blocks: int
    hidden_width: int
    inner_width: int
    calibration_tokens: int

    @classmethod
    def of(cls, graph: Graph, recipe: Recipe) -> "Workload":
        config = graph.model.config | graph.model.config.get("text_config", {})

        def size(*keys: str, default: int) -> int:
            return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), default)

        weights = sum(file.size for file in graph.model.identity.files.values())
        hidden_width = size("hidden_size", "n_embd", "d_model", default=1024)
        source_bits = 32 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else SOURCE_BITS
        table = hidden_width * size("vocab_size", default=0) * source_bits / 8
        table_count = 1 if config.get("tie_word_embeddings", True) else 2
        return cls(
            graph,
            recipe,
            weights=weights,
            tables=min(weights, 4 * hidden_width * size("vocab_size", default=0)),
            stored_tables=min(weights, table_count * table),
            source_bits=source_bits,
            blocks=size("num_hidden_layers", "n_layer", "num_layers", default=12),
            hidden_width=hidden_width,
            inner_width=size("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden_width),
            calibration_tokens=recipe.samples(CALIBRATION, graph.model.task) * recipe.sequence_length,
        )

    @property
    def weight_count(self) -> int:
        return 8 * self.weights // self.source_bits

    @property
    def in_blocks(self) -> float:
        return self.weights - self.tables

    @property
    def fp32_block(self) -> float:
        return 2 * self.in_blocks / self.blocks

    @property
    def stream(self) -> int:
        """The hidden states of all calibration windows."""
        return 4 * self.calibration_tokens * self.hidden_width

    def compression(self, job: Job) -> Compression:
        """Of the recipe that a job belongs to."""
        return Compression.model_validate(self.graph.jobs[job.needs[PLAN_ROLE]].settings)

    def packed(self, job: Job) -> float:
        """About the size of that recipe's model.tbm. For a goal, the most that it can be."""
        recipe = self.compression(job)
        if recipe.goal and (most_bytes := recipe.goal.most_bytes(self.weights, self.weight_count)):
            return min(most_bytes, self.weights)
        bits = recipe.bits
        table_bits = recipe.table_bits
        pattern = parse_sparsity(recipe.sparsity)
        if goal := recipe.goal:
            bits = WIDEST_BITS if goal.free_bits else bits
            table_bits = WIDEST_BITS if goal.free_table_bits else table_bits
            pattern = None if goal.free_pattern else pattern
        share = recipe.keep_dense * self._share(bits, None) + (1 - recipe.keep_dense) * self._share(bits, pattern)
        return self.stored_tables * self._share(table_bits, None) + (self.weights - self.stored_tables) * share

    def _share(self, bits: int, pattern: Pattern | None) -> float:
        """The size of a tensor in this form, as a share of its size in the source."""
        is_quantized = bits < SOURCE_BITS
        stored: float = bits if is_quantized else self.source_bits
        if pattern and (not is_quantized or pattern == Pattern(2, 4)):  # other patterns of integers store their zeros
            stored = stored * pattern.n / pattern.m + POSITION_BITS
        if is_quantized:
            stored += SCALE_BITS
        return stored / self.source_bits


def light(job: Job, work: Workload) -> Cost:
    return Cost()


def verify(job: Job, work: Workload) -> Cost:
    return Cost(threaded=True)


def download(job: Job, work: Workload) -> Cost:
    return Cost(disk=sum(file.size for folder in work.graph.model.downloads for file in folder.identity.files.values()))


def merge(job: Job, work: Workload) -> Cost:
    return Cost(disk=work.packed(job))


def export(job: Job, work: Workload) -> Cost:
    """The export holds pruned weights as zeros, and ONNX is traced from the whole model."""
    memory = 6 * work.weights if work.recipe.target == ONNX.name else 0
    return Cost(memory, disk=2 * work.packed(job))


def stream(job: Job, work: Workload, passes: float = 1.0) -> Cost:
    """Take windows through the model, a block at a time, and solve on their statistics."""
    statistics = 7 * 4 * work.inner_width**2
    memory = 8 * work.fp32_block + statistics + 4 * work.stream + min(2 << 30, 8 * work.stream)
    return Cost(memory, token_passes=passes * work.calibration_tokens, threaded=True, devices=1)


def calibrate(job: Job, work: Workload) -> Cost:
    return replace(stream(job, work), disk=work.stream * min(work.recipe.shards, work.blocks))


def gradients(job: Job, work: Workload) -> Cost:
    tokens = min(work.calibration_tokens, FISHER_TOKENS if job.settings.get("sampled_labels") else GRADIENT_TOKENS)
    cost = stream(job, work, passes=4 * tokens / work.calibration_tokens)
    return replace(cost, disk=4 * tokens * work.hidden_width * work.blocks)


def statistics(job: Job, work: Workload) -> Cost:
    """Each input of a block keeps half a square in bf16, and a band of it in fp32."""
    shards = work.recipe.shards
    widths = [work.hidden_width] * 3 + [work.inner_width]
    block = sum(width * (width + 4 * CHUNK) for width in widths)
    return replace(stream(job, work, STATISTICS_PASSES / shards), disk=block * work.blocks / shards + work.stream)


def rank(job: Job, work: Workload) -> Cost:
    return stream(job, work, passes=3)


def measure(job: Job, work: Workload) -> Cost:
    return stream(job, work, ROUNDING_PASSES)


def prune(job: Job, work: Workload) -> Cost:
    recipe = work.compression(job)
    strategy = strategy_of(recipe.method, recipe.strategy)
    shards = work.recipe.shards
    if not strategy.calibrated:
        return Cost(disk=work.packed(job) / shards, threaded=True, devices=1)
    if "states" not in job.needs:  # it only rounds
        return replace(stream(job, work, ROUNDING_PASSES / shards), disk=work.packed(job) / shards)
    snapshot = 2 * work.stream
    passes = strategy.passes + (REARRANGE_PASSES if recipe.rearrange else 0)
    return replace(stream(job, work, passes / shards), disk=(work.packed(job) + snapshot) / shards)


def _generate(work: Workload, token_passes: float, decoding_steps: float) -> Cost:
    """With the whole model in memory, and a KV cache."""
    memory = 2.2 * work.weights + min(4 << 30, 4 * work.weights)
    return Cost(memory, token_passes=token_passes, decoding_steps=decoding_steps, threaded=True, devices=1)


def windows(job: Job, work: Workload) -> Cost:
    request = TextRequest.model_validate(job.settings)
    tokens = request.count * request.length
    if "source" not in job.needs:  # the text is only tokenized
        return Cost(token_passes=4 * tokens)
    sampled = tokens * OWN_SHARE if request.text.broad else tokens
    return _generate(work, 4 * sampled, sampled / SAMPLED_ROWS)


def answer(job: Job, work: Workload) -> Cost:
    return _generate(work, work.calibration_tokens, PROBE_STEPS)


def run_model(job: Job, work: Workload) -> Cost:
    in_transformers = min(8e9, 4 * work.weights)
    memory = work.weights + 4 * work.tables + in_transformers
    return Cost(memory, token_passes=work.calibration_tokens, threaded=True, devices=1)


def distill(job: Job, work: Workload) -> Cost:
    recipe = work.recipe
    devices = recipe.distill_devices
    on_each_device = schedule.memory(work.in_blocks / 2, work.tables / 2, 4, devices) + 2 * work.fp32_block + 2e9
    checkpoints = 3 * 6 * work.in_blocks  # each has 12 bytes for a weight's 2
    working_at_once = devices if recipe.device == "cuda" else 1
    return Cost(
        memory=devices * on_each_device,
        disk=2 * work.packed(job) + checkpoints,
        token_passes=schedule.PASSES * recipe.distill_tokens / working_at_once,
        threaded=True,
        devices=devices,
    )


def peer(job: Job, work: Workload) -> Cost:
    """It takes every core, so that no costly job starts before a wrong file is refused."""
    identity = PeerIdentity.model_validate(job.settings)
    return Cost(disk=sum(file.size for file in identity.files.values()) if identity.repository else 0, threaded=True)


def peer_base(job: Job, work: Workload) -> Cost:
    return Cost(disk=work.weights)


def peer_quantize(job: Job, work: Workload) -> Cost:
    return Cost(disk=work.weights / 3, token_passes=work.calibration_tokens, threaded=True)
