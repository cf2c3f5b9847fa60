"""The stages that hold the compressed model against the dense one: on the held-out windows, and on the probes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tensorbit.artifacts import digest
from tensorbit.data.probes import load_probes
from tensorbit.data.searches import Searches
from tensorbit.errors import TensorbitError, say
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence, search_quality
from tensorbit.evaluate.latency import latency
from tensorbit.evaluate.results import Quality
from tensorbit.evaluate.shipped import open_runtime
from tensorbit.evaluate.speed import decoding_speeds
from tensorbit.formats.arrays import save_array
from tensorbit.formats.container import Container
from tensorbit.formats.store import Store
from tensorbit.matmul import tf32
from tensorbit.models.source import open_source
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.definitions import AnswerSettings, EvaluateSettings
from tensorbit.provenance import WindowsResult
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_tensor, load_windows, open_network, source_network


@tf32()
def baseline(job: JobContext) -> None:
    """Save the dense model's last hidden states on the held-out windows, once for all recipes."""
    streamer = Streamer(source_network(job, exact=True), load_windows(job))
    save_array(job.output / "final.part", streamer.through("dense evaluation"))


@tf32()
def _divergence(job: JobContext, container: Path) -> Quality:
    samples = load_windows(job)
    dense = Streamer(source_network(job, exact=True), samples)
    dense_final = load_tensor(job.input("baseline", "final.part"))
    compressed = open_network(Container(container), job.device, exact=True)
    runner = open_runtime(compressed, job.threads)
    held_out = WindowsResult.read(job.input("windows", "windows.json"))
    quality = divergence(dense, dense_final, compressed, runner, held_out.labels, held_out.kinds)
    if not held_out.searches:
        return quality
    searches = Searches(Container(job.input("windows", "windows.part")).read("searches"), held_out.searches)
    return quality.replace(retrieval=search_quality(searches, dense.network, compressed, runner))


def evaluate(job: JobContext[EvaluateSettings]) -> None:
    """Compare model.tbm with the dense model on those windows, and time both."""
    container = job.input("model", "model.tbm")
    result = _divergence(job, container)
    if result.is_language_model and not Container(container).has_superblocks:  # their speed here would tell nothing
        openers: list[Callable[[], Store]] = [partial(open_source, job.source), partial(Container, container)]
        dense_speed, speed = decoding_speeds(openers, job.threads)
        result = result.replace(dense_tokens_per_second=dense_speed, tokens_per_second=speed, threads=job.threads)
    if job.settings.latency:
        timed = latency(open_source(job.source), Container(container), load_windows(job), job.threads)
        result = result.replace(latency=timed)
    result.write(job.output / "quality.json")


def answer(job: JobContext[AnswerSettings]) -> None:
    """Put the probes to model.tbm, or to the dense model."""
    probes = load_probes(job.request.probes)
    if digest(probes) != job.settings.probes:
        raise TensorbitError(f"{job.request.probes} changed during the run. Run the same command again.")
    if job.has("model"):
        compressed = open_network(Container(job.input("model", "model.tbm")), job.device)
        result = ask(compressed, probes, "probes", job.threads)
    else:
        result = ask(source_network(job), probes, "dense probes")
    if result.skipped:
        say(f"The probes are skipped: {result.skipped}.")
    result.write(job.output / "answers.json")
