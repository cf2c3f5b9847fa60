"""Measure what rounding and pruning each matrix costs. Every goal for a model is planned from this one job."""

import statistics
import time
from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor

from tensorbit.compress.inventory import take_inventory
from tensorbit.compress.tables import head_gram, head_layer
from tensorbit.compress.trials import Trials, TrialStates, split_for_trials, with_rounded_table
from tensorbit.errors import TensorbitError, say
from tensorbit.evaluate.divergence import compare_finals
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.machine import release_freed_pages
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.pipeline.definitions import MeasureSettings
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.measurements import Harm, Measurements
from tensorbit.progress import Progress
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_gradient, load_windows, source_network

SNAPSHOT_SECONDS = 120.0
STREAMS = ("solving", "judging", "rounded")
EMBEDDING_GRADIENT = -1  # the number of the block before the first


@torch.no_grad()
def measure(job: JobContext[MeasureSettings]) -> None:
    """Leaves measurements.json, and in head.part the statistics against which a language model's head is solved."""
    network = source_network(job)
    windows = load_windows(job)
    parts = split_for_trials(windows)
    pattern = Pattern.parse(job.settings.sparsity)
    trials = Trials(Streamer(network, windows[parts.solving]), Streamer(network, windows[parts.judging]), pattern)
    states = _through_the_blocks(job, trials)

    together = compare_finals(trials.judging, states.judging, trials.judging, states.rounded).kl_divergence
    kl_for_harm = together / max(states.rounding_harm.total(), 1e-30)
    inventory = take_inventory(network)
    rounding = _for_every_matrix(inventory, states.rounding_harm)
    pruning = _for_every_matrix(inventory, states.pruning_harm)
    harm = {key: Harm(rounding=kl_for_harm * rounding[key], pruning=kl_for_harm * pruning[key]) for key in rounding}

    head = head_layer(network)
    grams = {}
    if head:
        gram = head_gram(trials.solving, head, states.solving) + head_gram(trials.judging, head, states.judging)
        grams = dict.fromkeys(inventory.sharing_weights(head.sources[0]), gram)
    tied = network.tied_copies()
    for table in inventory.tables:
        if table not in tied:
            copies = [name for name in inventory.sharing_weights(table) if name in tied]
            rounded = Streamer(with_rounded_table(network, table, grams.get(table), copies), windows[parts.judging])
            kl = kl_for_harm * _harm_as_embedding(job, trials.judging, rounded)
            if table in grams:
                kl += compare_finals(trials.judging, states.judging, rounded, states.judging).kl_divergence
            harm[table] = Harm(rounding=kl, is_table=True)

    save_arrays(job.output / "head.part", {name: gram for name, gram in grams.items() if name not in tied}, {})
    Measurements(harm=harm, tied=tied).write(job.output / "measurements.json")
    (job.output / "snapshot.part").unlink(missing_ok=True)


def _through_the_blocks(job: JobContext, trials: Trials) -> TrialStates:
    """A killed job goes on from its latest snapshot."""
    blocks = len(trials.network.blocks)
    states = trials.start()
    first = _restore(job, states)
    if first:
        say(f"measure: keeping {first} of {blocks} blocks.")
    progress = Progress("measure", blocks, first)
    next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
    for block in range(first, blocks):
        with trials.network.loaded(block):
            trials.run(block, states, load_gradient(job, block))
        release_freed_pages()
        progress.advance()
        if time.monotonic() > next_snapshot:
            _save_snapshot(job, states, block + 1)
            next_snapshot = time.monotonic() + SNAPSHOT_SECONDS
    return states


def _inputs_mark(job: JobContext) -> list[dict[str, str]]:
    """Tells a snapshot from one of other windows, as another processor samples them."""
    files = (job.input("windows", "windows.part"), job.input("gradients", "gradient-0.part"))
    return [Container(file).hashes("array") for file in files]


def _save_snapshot(job: JobContext, states: TrialStates, block: int) -> None:
    facts = {
        "inputs": _inputs_mark(job),
        "block": block,
        "rounding": states.rounding_harm,
        "pruning": states.pruning_harm,
    }
    job.confirm_inputs()
    job.keep(save_arrays(job.output / "snapshot.part", {name: getattr(states, name) for name in STREAMS}, facts))


def _restore(job: JobContext, states: TrialStates) -> int:
    """Returns the next block."""
    with suppress(OSError, TensorbitError):
        snapshot = Container(job.output / "snapshot.part")
        snapshot.check_bytes()
        facts = snapshot.provenance
        if facts["inputs"] == _inputs_mark(job):
            for name in STREAMS:
                getattr(states, name).copy_(torch.from_numpy(snapshot.read(name)))
            states.rounding_harm.update(facts["rounding"])
            states.pruning_harm.update(facts["pruning"])
            return int(facts["block"])
    return 0


def _for_every_matrix(inventory: Inventory, harm: Counter[str]) -> dict[str, float]:
    """A matrix that no token reached, such as a rare expert, is taken to be as sensitive as the median one."""
    by_weight = [harm[matrix.key] / matrix.weights for matrix in inventory.matrices if harm[matrix.key] > 0]
    typical = statistics.median(by_weight or [0.0])
    return {matrix.key: harm[matrix.key] or typical * matrix.weights for matrix in inventory.matrices}


def _harm_as_embedding(job: JobContext, dense: Streamer, rounded: Streamer) -> float:
    change: Tensor = rounded.embed() - dense.embed()
    by_token = (change * load_gradient(job, EMBEDDING_GRADIENT).to(change.device)).sum(-1)
    return by_token.square().sum().item() / 2
