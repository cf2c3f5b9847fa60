"""The stages that hold the compressed model against the dense one: on the held-out windows, and on the probes."""

from collections.abc import Callable
from functools import partial

from tensorbit.artifacts import digest
from tensorbit.data.probes import load_probes
from tensorbit.data.searches import Searches
from tensorbit.errors import TensorbitError, say
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.divergence import divergence, search_quality
from tensorbit.evaluate.latency import latency
from tensorbit.evaluate.results import PeerResult, Quality
from tensorbit.evaluate.shipped import Predictor, open_runtime
from tensorbit.evaluate.speed import decoding_speeds
from tensorbit.export.exporters import exporter, made_for
from tensorbit.formats.arrays import save_array
from tensorbit.formats.container import Container
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.layout import LAYOUT, Layout, PlacedModel
from tensorbit.formats.store import Store
from tensorbit.matmul import tf32
from tensorbit.models.streaming import Streamer
from tensorbit.pipeline.judging import AnswerSettings, EvaluateSettings
from tensorbit.provenance import PeerIdentity, WindowsResult
from tensorbit.runtime.runner import Runner
from tensorbit.stages.context import JobContext
from tensorbit.stages.loading import load_tensor, load_windows, open_judged, source_network
from tensorbit.stages.peers import open_peer
from tensorbit.targets import TARGETS


@tf32()
def baseline(job: JobContext) -> None:
    """Save the dense model's last hidden states on the held-out windows, once for all recipes."""
    streamer = Streamer(source_network(job, exact=True), load_windows(job))
    save_array(job.output / "final.part", streamer.through("dense evaluation"))


def _open_shipped(job: JobContext) -> tuple[Store, Predictor | None]:
    """What the job judges: a peer, the file that was exported, or model.tbm. ONNX also comes with its runtime."""
    if job.has("peer"):
        return open_peer(job, job.input("peer")), None
    container = Container(job.input("model", "model.tbm"))
    if not job.has("export"):
        return container, None
    target = TARGETS[made_for(container)]
    file = job.input("model", target.weights_file)
    if job.has("layout"):
        return PlacedModel(GgufFile(file), container, Layout.read(job.input("layout", LAYOUT))), None
    exported = exporter(target.name).read_back(file, container, job.threads)
    return (exported, None) if isinstance(exported, Store) else (container, exported)


@tf32()
def _divergence(job: JobContext, store: Store, runner: Predictor | None) -> Quality:
    samples = load_windows(job)
    dense = Streamer(source_network(job, exact=True), samples)
    dense_final = load_tensor(job.input("baseline", "final.part"))
    compressed = open_judged(store, job.device)
    runner = runner or open_runtime(compressed, job.threads)
    held_out = WindowsResult.read(job.input("windows", "windows.json"))
    quality = divergence(dense, dense_final, compressed, runner, held_out.labels, held_out.kinds)
    if not held_out.searches:
        return quality
    searches = Searches(Container(job.input("windows", "windows.part")).read("searches"), held_out.searches)
    return quality.replace(retrieval=search_quality(searches, dense.network, compressed, runner))


def evaluate(job: JobContext[EvaluateSettings]) -> None:
    """Compare the model that ships with the dense one on those windows, and time both if its runtime is at hand."""
    store, runner = _open_shipped(job)
    result = _divergence(job, store, runner)
    if job.settings.latency and not store.is_export:
        runner = runner or Runner(store, threads=job.threads)
        result = result.replace(latency=latency(job.open_source(), runner, load_windows(job), job.threads))
    if result.is_language_model and not store.is_export:
        container = store.path
        del store  # which keeps its file mapped
        openers: list[Callable[[], Store]] = [job.open_source, partial(Container, container)]
        dense_speed, speed = decoding_speeds(openers, job.threads)
        result = result.replace(dense_tokens_per_second=dense_speed, tokens_per_second=speed, threads=job.threads)
    result.write(job.output / "quality.json")


def peer_evaluate(job: JobContext[PeerIdentity]) -> None:
    """Likewise for a peer. Its size is noted here, so that a report does not need a file that was cleaned."""
    peer = open_peer(job, job.input("peer"))
    _divergence(job, peer, None).write(job.output / "quality.json")
    PeerResult(name=job.settings.name, file_bytes=peer.file.file_bytes).write(job.output / "peer.json")


def answer(job: JobContext[AnswerSettings]) -> None:
    """Put the probes to the model that ships, to a peer, or to the dense model."""
    probes = load_probes(job.request.probes)
    if digest(probes) != job.settings.probes:
        raise TensorbitError(f"{job.request.probes} changed during the run. Run the same command again.")
    if job.has("model") or job.has("peer"):
        store, _ = _open_shipped(job)
        result = ask(open_judged(store, job.device), probes, "probes", job.threads)
    else:
        result = ask(source_network(job), probes, "dense probes")
    if result.skipped:
        say(f"The probes are skipped: {result.skipped}.")
    result.write(job.output / "answers.json")
