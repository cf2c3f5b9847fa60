"""Measure what rounding and pruning each matrix costs. Every goal for a model and a target is planned from this job."""

import statistics
from functools import partial

import torch

from tensorbit.compress.fisher import Fisher
from tensorbit.compress.inventory import take_inventory
from tensorbit.compress.rounder import Rounder
from tensorbit.compress.sensitivity import sampled_windows
from tensorbit.compress.trials import Trials
from tensorbit.evaluate.divergence import compare_finals
from tensorbit.machine import release_freed_pages
from tensorbit.matmul import linear
from tensorbit.models.streaming import Streamer
from tensorbit.pattern import Pattern
from tensorbit.pipeline.making import MeasureSettings
from tensorbit.planning.folding import find_folds
from tensorbit.planning.form import Form
from tensorbit.planning.inventory import Inventory
from tensorbit.planning.measurements import Harm, Measurements
from tensorbit.progress import track
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_head_statistics, load_statistics, load_windows, source_network
from tensorbit.targets import TARGETS

TRIAL_BITS = 4  # which every target has


@torch.no_grad()
def measure(job: JobContext[MeasureSettings]) -> None:
    network = source_network(job)
    inventory = take_inventory(network)
    tied = network.tied_copies()
    tables = [table for table in inventory.tables if table not in tied]
    folds = find_folds(network.store, [*tables, *(name for matrix in inventory.matrices for name in matrix.tensors)])
    rounder = Rounder(network, TARGETS[job.settings.target], folds)
    trials = Trials(rounder, Fisher(job.input("gradients", "fisher.part")), Pattern.parse(job.settings.sparsity))

    harm: dict[str, Harm] = {}
    for block in track(range(len(network.blocks)), "measure"):
        for shared in load_statistics(job, network, block):
            for key, found in trials.of_layers(shared).items():
                harm[key] = harm[key].plus(found) if key in harm else found  # a tensor may hold several experts
        release_freed_pages()
    harm = _for_every_matrix(inventory, harm)
    correction = 1.0 if network.modality.causal else _correction(job, rounder, harm)
    head = load_head_statistics(job, network)
    harm |= {table: trials.of_table(table, head) for table in tables}
    corrected = {key: found.times(correction) for key, found in harm.items()}
    Measurements(harm=corrected, tied=tied).write(job.output / "measurements.json")


def _for_every_matrix(inventory: Inventory, harm: dict[str, Harm]) -> dict[str, Harm]:
    """A matrix that no token reached, such as a rare expert, is taken to be as sensitive as the median one."""
    tried = [matrix for matrix in inventory.matrices if matrix.key in harm]
    sensitivities = [harm[matrix.key].sensitivity / matrix.weights for matrix in tried]
    pruning = [harm[matrix.key].pruning / matrix.weights for matrix in tried]
    typical = Harm.by_noise(statistics.median(sensitivities or [0.0]), statistics.median(pruning or [0.0]))
    return {matrix.key: harm.get(matrix.key) or typical.times(matrix.weights) for matrix in inventory.matrices}


def _correction(job: JobContext, rounder: Rounder, harm: dict[str, Harm]) -> float:
    """The KL divergence of a model that writes no text is not that of its tokens, so one real trial sets the scale."""
    network = rounder.network
    number_format = rounder.target.format_of(TRIAL_BITS, is_table=False)
    assert number_format is not None
    windows = load_windows(job)
    streamer = Streamer(network, windows[sampled_windows(windows)])
    dense = streamer.embed()
    states = dense.clone()
    estimate = 0.0
    for block in track(range(len(network.blocks)), "measure the whole"):
        streamer.run(block, dense)
        formats = dict.fromkeys(network.layers(block), number_format)
        rounded = rounder.round_dense(load_statistics(job, network, block), formats, set(formats))
        estimate += sum(harm[key].of(Form(None, number_format)) for key in {layer.sources[0] for layer in rounded})
        with network.loaded(block):
            for layer, (quantized, _) in rounded.items():
                weight = torch.from_numpy(quantized.weights()).to(network.device, network.precision)
                layer.product = partial(linear, weight=weight, bias=layer.bias)
            streamer.advance(block, states)
    return compare_finals(streamer, dense, streamer, states).kl_divergence / max(estimate, 1e-30)
