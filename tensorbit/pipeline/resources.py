"""Disk, memory and time for each job, estimated from the model's size."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbit.compress.distill import schedule
from tensorbit.compress.strategies import GRADIENT_TOKENS, strategy_of
from tensorbit.devices import visible_gpus
from tensorbit.errors import TensorbitError
from tensorbit.machine import available_cores
from tensorbit.pattern import parse_sparsity
from tensorbit.pipeline.keys import Job, Plan
from tensorbit.progress import size
from tensorbit.recipe import Recipe
from tensorbit.storage import WORK

COMPUTING = ("calibrate", "gradients", "rank", "prune", "smoke", "baseline", "evaluate", "answer", "distill")
CLUSTER_THREADS = 8
FLOPS = {"cpu": 3e10, "cuda": 3e13}  # a slow core, a modest card
# Generating reads all weights and the KV cache at each step. On a small card, a step serves few windows.
BANDWIDTH, SAMPLED_ROWS, PROBE_STEPS = (2e10, 2e11), 12, 1000
# Forward passes over the calibration windows that each stage is worth, with its solving.
PASSES = {"windows": 4, "calibrate": 1, "gradients": 4, "rank": 3}


def computes(job: Job) -> bool:
    return job.stage in COMPUTING or (job.stage == "windows" and "source" in job.needs)


def gpus(job: Job, recipe: Recipe) -> int:
    return recipe.distill_devices if job.stage == "distill" else int(computes(job))


def threads(job: Job, recipe: Recipe, cores: int | None) -> int:
    """`cores` is None on a cluster."""
    if not (computes(job) or job.stage.startswith("verify")):
        return 1
    if recipe.threads or cores is None:
        return recipe.threads or CLUSTER_THREADS
    sharing = len(visible_gpus()) if job.stage == "prune" and recipe.device != "cpu" else 1
    return max(1, min(cores, available_cores()) // max(1, min(sharing, recipe.shards)))


@dataclass(frozen=True)
class Sizes:
    """Bytes, unless named otherwise."""

    weights: int
    outside: float  # embeddings and head
    blocks: int
    hidden: int
    inner: int
    tokens: int

    @classmethod
    def of(cls, plan: Plan, recipe: Recipe) -> "Sizes":
        config: dict[str, Any] = {**plan.model.config, **plan.model.config.get("text_config", {})}

        def first(default: int, *keys: str) -> int:
            return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), default)

        weights = sum(file["size"] for file in plan.model.identity["files"].values())
        hidden = first(1024, "hidden_size", "n_embd", "d_model")
        return cls(
            weights,
            min(weights, 4 * hidden * first(0, "vocab_size")),
            first(12, "num_hidden_layers", "n_layer", "num_layers"),
            hidden,
            first(4 * hidden, "intermediate_size", "ffn_dim", "n_inner"),
            recipe.samples("calibration", plan.model.task) * recipe.sequence_length,
        )

    @property
    def stream(self) -> int:
        return 4 * self.tokens * self.hidden

    def packed(self, job: Job, plan: Plan, recipe: Recipe) -> float:
        settings = (job if job.stage == "prune" else plan.jobs[job.needs["shard 0"]]).settings
        own = settings["recipe"]
        pattern, dense = parse_sparsity(own["sparsity"]), own.get("bits", 16) / 16
        pruned = dense * pattern.n / pattern.m + 1 / 16 if pattern else dense
        kept = own["keep_dense"] * dense + (1 - own["keep_dense"]) * pruned
        kept = dense + 1 / 64 if "bits" in own else kept  # at most: some patterns store their zeros
        return self.outside * own.get("table_bits", 16) / 16 + (self.weights - self.outside) * kept


def require_space(results: Path, plan: Plan, recipe: Recipe, pending: Collection[str]) -> None:
    sizes, needed = Sizes.of(plan, recipe), 0.0
    for job in (plan.jobs[folder] for folder in pending):
        folder, wanted = job.folder, 0.0
        if job.stage == "download" and not plan.model.folder:
            folder, wanted = f"{Path(job.folder).parent}/files", sizes.weights
        elif job.stage == "calibrate":
            wanted = sizes.stream * min(recipe.shards, sizes.blocks)
        elif job.stage == "gradients":
            wanted = 4 * min(sizes.tokens, GRADIENT_TOKENS) * sizes.hidden * sizes.blocks
        elif job.stage == "prune":
            wanted = (sizes.packed(job, plan, recipe) + 2 * sizes.stream * ("states" in job.needs)) / recipe.shards
        elif job.stage == "merge":
            wanted = sizes.packed(job, plan, recipe)
        elif job.stage == "distill":
            checkpoints = 3 * 6 * (sizes.weights - sizes.outside)  # each has 12 bytes for a weight's 2
            wanted = 2 * sizes.packed(plan.jobs[job.needs["start"]], plan, recipe) + checkpoints
        held = max(sum(path.stat().st_size for path in (top / folder).glob("*")) for top in (results, results / WORK))
        needed += max(0, wanted - held)
    if needed > (free := shutil.disk_usage(results).free):
        raise TensorbitError(
            f"The disk is too full: the remaining work needs about {size(needed)} in {results}, and "
            f"{size(free)} is free. Free some space, or set `results` to a larger disk."
        )


def memory_mb(job: Job, sizes: Sizes, recipe: Recipe) -> int:
    block = 2 * (sizes.weights - sizes.outside) / sizes.blocks  # in fp32
    wanted = block + 2 * sizes.outside
    if job.stage in ("windows", "answer") and computes(job):
        wanted += 2.2 * sizes.weights + min(4 << 30, 4 * sizes.weights)
    elif job.stage == "distill":
        devices = recipe.distill_devices
        held = schedule.memory((sizes.weights - sizes.outside) / 2, sizes.outside / 2, 4, devices) + 2 * block + 2e9
        wanted += devices * held
    elif job.stage in ("smoke", "evaluate"):
        wanted += sizes.weights + 4 * sizes.outside + min(8e9, 4 * sizes.weights)  # the last for plain transformers
    elif job.stage in COMPUTING and (recipe.approach.calibrated or job.stage != "prune"):
        wanted += 8 * block + 7 * 4 * sizes.inner**2 + 4 * sizes.stream + min(2 << 30, 8 * sizes.stream)
    return int(1500 + wanted / 1e6)


def minutes(job: Job, sizes: Sizes, recipe: Recipe, threads: int) -> int:
    passes = PASSES.get(job.stage, 1.0 if computes(job) else 0.0)
    if job.stage == "prune":
        passes = strategy_of(*map(job.settings["recipe"].get, ("method", "strategy"))).passes / recipe.shards
    tokens = job.settings["count"] * job.settings["length"] if job.stage == "windows" else sizes.tokens
    if job.stage == "distill":
        tokens = recipe.distill_tokens
        passes = schedule.PASSES / (recipe.distill_devices if recipe.device == "cuda" else 1)
    rate = FLOPS["cuda"] if recipe.device == "cuda" else FLOPS["cpu"] * threads
    reads = tokens / SAMPLED_ROWS if job.stage == "windows" else PROBE_STEPS * (job.stage == "answer")
    reading = computes(job) * reads * 1.3 * sizes.weights / BANDWIDTH[recipe.device == "cuda"]
    return int(10 + (reading + 2 * passes * sizes.weights * tokens / rate + 3 * sizes.weights / 2e8) / 60)
