"""What a job of each stage takes, estimated from the model's size. resources.py turns that into requests."""

from dataclasses import dataclass, replace

from tensorbit.compress.distill import schedule
from tensorbit.compress.strategies import FISHER_TOKENS, GRADIENT_TOKENS, strategy_of
from tensorbit.data.broad_text import OWN_SHARE
from tensorbit.machine import MOST_WIDENED_BYTES
from tensorbit.number_formats import SOURCE_BITS
from tensorbit.pattern import Pattern, parse_sparsity
from tensorbit.pipeline.graph import PLAN_ROLE, Graph, Job
from tensorbit.pipeline.texts import CALIBRATION, EVALUATION, LONG_SAMPLED, QUESTIONS, TextRequest
from tensorbit.provenance import Compression, PeerIdentity
from tensorbit.recipe import Recipe
from tensorbit.rounding_sweep import CHUNK
from tensorbit.targets import ONNX

# Work is counted in passes: one token through the whole model. docs/benchmarks.md has the runs behind these numbers.
SAMPLED_ROWS = 12  # windows that one decoding step serves, where memory is short
PROBE_STEPS = 440
PROBE_PASSES = 12000
# For each token of the windows.
REARRANGE_PASSES = 2
STATISTICS_PASSES = 2.3
GRADIENT_PASSES = 4.5
# Work on every weight takes as long as this many passes in fp32.
READING_PASSES = 100
LOADING_PASSES = 500
MEASURING_PASSES = 1100
ROUNDING_PASSES = 2200
LLAMA_QUANTIZE_PASSES = 4000
SOLVER_OPERATIONS = 9  # for each block, times the cube of its widest input
WIDEST_BITS = 8  # that a goal chooses
# For each weight of a matrix, besides the values.
POSITION_BITS = 1
SCALE_BITS = 0.25


@dataclass(frozen=True)
class Cost:
    memory: float = 0.0  # bytes, beyond Python's own
    disk: float = 0.0  # bytes that it writes
    rough_passes: float = 0.0  # in bf16, where the processor has it
    exact_passes: float = 0.0  # in fp32
    decoding_steps: float = 0.0  # each reads all the weights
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
    evaluation_tokens: int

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
        text_count = 2 if any("joined" in job.needs for job in graph.jobs.values()) else 1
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
            calibration_tokens=text_count * recipe.samples(CALIBRATION, graph.model.task) * recipe.sequence_length,
            evaluation_tokens=text_count * recipe.samples(EVALUATION, graph.model.task) * recipe.sequence_length,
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
    def streamed(self) -> float:
        """One block and the tables, which a job holds while it takes the model a part at a time."""
        return self.fp32_block + 2 * self.tables

    @property
    def stream(self) -> int:
        """The hidden states of all calibration windows."""
        return 4 * self.calibration_tokens * self.hidden_width

    def tokens(self, job: Job) -> float:
        """Of the calibration windows, and of any questions that follow them."""
        if QUESTIONS not in job.needs:
            return self.calibration_tokens
        questions = TextRequest.model_validate(self.graph.jobs[job.needs[QUESTIONS]].settings)
        return self.calibration_tokens + questions.count * questions.length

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
    return Cost(work.streamed, exact_passes=READING_PASSES / work.recipe.shards, threaded=True)


def download(job: Job, work: Workload) -> Cost:
    return Cost(disk=sum(file.size for folder in work.graph.model.downloads for file in folder.identity.files.values()))


def merge(job: Job, work: Workload) -> Cost:
    return Cost(disk=work.packed(job), exact_passes=READING_PASSES)


def export(job: Job, work: Workload) -> Cost:
    """The export holds pruned weights as zeros, and ONNX is traced from the whole model."""
    memory = 6 * work.weights if work.recipe.target == ONNX.name else work.streamed
    growth = 2 if work.recipe.sparsity else 1
    return Cost(memory, disk=growth * work.packed(job), exact_passes=LOADING_PASSES)


def _stream(work: Workload, rough_passes: float = 0.0, exact_passes: float = 0.0) -> Cost:
    """Take windows through the model, a block at a time."""
    memory = work.streamed + 2 * work.fp32_block + 4 * work.stream
    return Cost(memory, rough_passes=rough_passes, exact_passes=exact_passes, threaded=True, devices=1)


def _solve(work: Workload, rough_passes: float = 0.0, exact_passes: float = 0.0, squares: int = 2) -> Cost:
    """Likewise, with statistics that take `squares` times the square of the widest input."""
    cost = _stream(work, rough_passes, exact_passes)
    return replace(cost, memory=cost.memory + squares * (work.fp32_block + 4 * work.inner_width**2))


def calibrate(job: Job, work: Workload) -> Cost:
    shards = min(work.recipe.shards, work.blocks)
    cost = _stream(work, work.tokens(job) * (shards - 1) / shards)
    return replace(cost, disk=4 * work.tokens(job) * work.hidden_width * shards)


def gradients(job: Job, work: Workload) -> Cost:
    tokens = min(work.tokens(job), FISHER_TOKENS if job.settings.get("sampled_labels") else GRADIENT_TOKENS)
    return replace(_stream(work, GRADIENT_PASSES * tokens), disk=2 * tokens * work.hidden_width * work.blocks)


def statistics(job: Job, work: Workload) -> Cost:
    """Each input of a block keeps half a square in bf16, and a band of it in fp32."""
    shards = work.recipe.shards
    widths = [work.hidden_width] * 3 + [work.inner_width]
    block = sum(width * (width + 4 * CHUNK) for width in widths)
    cost = _solve(work, STATISTICS_PASSES * work.calibration_tokens / shards)
    return replace(cost, disk=block * work.blocks / shards + work.stream)


def rank(job: Job, work: Workload) -> Cost:
    return _solve(work, 3 * work.tokens(job), squares=7)


def measure(job: Job, work: Workload) -> Cost:
    return _solve(work, exact_passes=MEASURING_PASSES)


def prune(job: Job, work: Workload) -> Cost:
    recipe = work.compression(job)
    strategy = strategy_of(recipe.method, recipe.strategy)
    shards = work.recipe.shards
    packed = work.packed(job) / shards
    if not strategy.calibrated:
        return replace(_stream(work, exact_passes=LOADING_PASSES / shards), disk=packed)
    rounding = ROUNDING_PASSES if recipe.goal or recipe.bits < SOURCE_BITS else 0
    if "states" not in job.needs:  # it only rounds
        return replace(_solve(work, exact_passes=rounding / shards), disk=packed)
    streaming = (strategy.passes + (REARRANGE_PASSES if recipe.rearrange else 0)) * work.tokens(job)
    solving = SOLVER_OPERATIONS * work.blocks * work.inner_width**3 / (2 * work.weight_count)
    snapshot = 2 * work.stream
    cost = _solve(work, streaming / shards, (solving + rounding) / shards, squares=7)
    return replace(cost, disk=packed + snapshot / shards)


def _generate(work: Workload, passes: float, decoding_steps: float) -> Cost:
    """With the whole model in memory, and a KV cache."""
    cache = min(max(1.5 * 2**30, work.weights / 3), 4 * 2**30, 7 * work.weights)
    cost = replace(_stream(work, passes, LOADING_PASSES), decoding_steps=decoding_steps)
    return replace(cost, memory=work.weights + work.tables + cache)


def windows(job: Job, work: Workload) -> Cost:
    request = TextRequest.model_validate(job.settings)
    if "source" not in job.needs:  # the text is only tokenized
        return Cost(4 * request.count * request.length)
    rows = request.count if request.role in LONG_SAMPLED else request.count * OWN_SHARE
    return _generate(work, 2 * rows * request.length, max(1, rows / SAMPLED_ROWS) * request.length)


def answer(job: Job, work: Workload) -> Cost:
    cost = _generate(work, PROBE_PASSES, PROBE_STEPS)
    if 4 * work.weight_count > MOST_WIDENED_BYTES:
        return cost
    # A small model answers in fp32.
    return replace(cost, memory=cost.memory + work.weights, rough_passes=0, exact_passes=PROBE_PASSES)


def baseline(job: Job, work: Workload) -> Cost:
    return _stream(work, exact_passes=work.evaluation_tokens)


def smoke(job: Job, work: Workload) -> Cost:
    """It holds the model as the runtime does, and a small one in transformers too."""
    memory = work.weights + 2 * work.tables + min(3 * work.weights, 1e9)
    return Cost(memory, exact_passes=2 * LOADING_PASSES, threaded=True, devices=1)


def evaluate(job: Job, work: Workload) -> Cost:
    """Both models' heads are multiplied in fp32."""
    heads = 2 * work.evaluation_tokens * work.tables / (4 * work.weight_count)
    return replace(smoke(job, work), rough_passes=work.evaluation_tokens, exact_passes=2 * LOADING_PASSES + heads)


def distill(job: Job, work: Workload) -> Cost:
    recipe = work.recipe
    devices = recipe.distill_devices
    on_each_device = schedule.memory(work.in_blocks / 2, work.tables / 2, 4, devices) + 2 * work.fp32_block + 2e9
    checkpoints = 3 * 6 * work.in_blocks  # each has 12 bytes for a weight's 2
    working_at_once = devices if recipe.device == "cuda" else 1
    return Cost(
        memory=work.streamed + devices * on_each_device,
        disk=2 * work.packed(job) + checkpoints,
        rough_passes=schedule.PASSES * recipe.distill_tokens / working_at_once,
        threaded=True,
        devices=devices,
    )


def peer(job: Job, work: Workload) -> Cost:
    """It takes every core, so that no costly job starts before a wrong file is refused."""
    identity = PeerIdentity.model_validate(job.settings)
    return Cost(disk=sum(file.size for file in identity.files.values()) if identity.repository else 0, threaded=True)


def locate(job: Job, work: Workload) -> Cost:
    """It takes every core too, for the same reason."""
    return Cost(work.streamed, exact_passes=LOADING_PASSES, threaded=True)


def peer_base(job: Job, work: Workload) -> Cost:
    return Cost(work.streamed, disk=work.weights, exact_passes=LOADING_PASSES)


def peer_quantize(job: Job, work: Workload) -> Cost:
    return Cost(work.weights, disk=work.weights / 3, exact_passes=LLAMA_QUANTIZE_PASSES, threaded=True)
