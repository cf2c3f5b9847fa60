"""Refuse what cannot work, before the weights are downloaded, and take the model's inventory."""

import json
from pathlib import Path

import torch

from tensorbit import hub
from tensorbit.artifacts import write_bytes
from tensorbit.compress.inventory import take_inventory
from tensorbit.data.images import blank_images
from tensorbit.devices import choose_device
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError, say
from tensorbit.export.exporters import exporter
from tensorbit.formats.blueprint import with_embedding_named
from tensorbit.formats.checkpoint import INDEX, Checkpoint, holds_weights, is_side_file, read_header
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.likeness import require_same_design
from tensorbit.formats.gguf.model import GgufModel
from tensorbit.formats.store import Store
from tensorbit.formats.writer import deflated, file_bytes
from tensorbit.matmul import rough_dtype
from tensorbit.models.network import CPU, Network
from tensorbit.models.rehearsal import PlaceholderStore, rehearse
from tensorbit.models.source import assembled
from tensorbit.models.tasks import IMAGES
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.pattern import parse_sparsity
from tensorbit.pipeline.inputs import SourceFolder
from tensorbit.pipeline.making import CheckSettings
from tensorbit.pipeline.texts import CALIBRATION, EVALUATION, LONG_SAMPLED, SETTING_OF_ROLE, TextRequest
from tensorbit.planning.from_goal import require_reachable_size
from tensorbit.planning.from_settings import unprunable
from tensorbit.planning.inventory import Inventory
from tensorbit.recipe import SELF
from tensorbit.stages.context import JobContext
from tensorbit.targets import GGUF, TARGETS
from tensorbit.writing.own_text import require_feasible

ZLIB_SPREAD = 1.02  # another machine's zlib may compress a little less
ZLIB_HEADER = 16  # bytes


def check(job: JobContext[CheckSettings]) -> None:
    """Leaves the config, the tokenizer and inventory.json."""
    settings = job.settings
    cluster = job.request.cluster
    device = CPU
    if not cluster:  # there, the submit host's hardware says nothing about the nodes'
        backend = choose_device(settings.device)
        say(f"Using the {backend.name.upper()} kernels: {backend.reason}.")
        device = backend.torch()
    network = Network(_blank_model(job))
    rehearse(network, _blank_samples(network))
    inventory = _with_sizes(take_inventory(network), network, job)
    target = TARGETS[settings.target]
    if target.is_export and not settings.has_base:
        inventory = inventory.replace(carried_bytes=exporter(target.name).check(network.store))
    if target.text_only and network.towers:
        inventory = inventory.replace(left_out=network.tower_tensors())
    _check_peers(job, network.store)
    unprunable(inventory, parse_sparsity(settings.sparsity), settings.ignore, settings.keep_whole)
    if settings.size_goal:
        require_reachable_size(inventory, settings.size_goal)
    network.device = device
    network.precision = rough_dtype(device)
    for text in settings.texts:
        _check_text(network, text, cluster)
    inventory.write(job.output / "inventory.json")


def _check_peers(job: JobContext[CheckSettings], blank: Store) -> None:
    """The user's own files by their headers. One that llama-quantize makes starts from our GGUF file of the source."""
    if any(peer.quantizer for peer in job.settings.peers):
        try:
            exporter(GGUF.name).check(blank)
        except TensorbitError as error:
            cause = str(error).partition(". ")[0]
            raise TensorbitError(f"compare_with takes only files for this model, and no types. {cause}.") from error
    for path in job.request.job.user_files:
        require_same_design(GgufModel(GgufFile(Path(path)), blank))


def _with_sizes(inventory: Inventory, network: Network, job: JobContext[CheckSettings]) -> Inventory:
    identity = job.settings.source
    lengths = {
        name: listed.size for folder in job.request.model.folders for name, listed in folder.licence_files.items()
    }
    lengths |= {name: len(deflated(read())) for name, read in network.store.files.items()}
    carried = {name: int(ZLIB_SPREAD * length) + ZLIB_HEADER for name, length in lengths.items()}
    described = len(json.dumps([identity.as_json(), list(inventory.ties), network.tower_weights()]))
    return inventory.replace(
        source_bytes=sum(file.size for name, file in identity.files.items() if name.endswith(".safetensors")),
        carried_bytes=described + sum(file_bytes(name, length) for name, length in carried.items()),
    )


def _blank_model(job: JobContext[CheckSettings]) -> Store:
    """The model without its weights. Its small files are left for the jobs that read texts."""
    store = assembled(*(_blank_folder(folder, job.source_path(folder)) for folder in job.request.model.folders))
    for name in filter(is_side_file, store.files):
        write_bytes(job.output / name, store.files[name]())
    return PlaceholderStore(store.path, store.format, store.entries, store.files)


def _blank_folder(folder: SourceFolder, path: Path) -> PlaceholderStore:
    """Files that have not been downloaded yet are read from the Hub."""
    identity = folder.identity
    if folder.path:
        stored = Checkpoint(path)
        return PlaceholderStore(path, "blank", stored.entries, stored.files)
    repository = hub.Repository(identity.name, str(identity.revision))
    store = PlaceholderStore(Path(identity.name), "blank")
    for name, listed in identity.files.items():
        if holds_weights(name):
            store.entries |= _tensors(path / name, listed.size, repository)
        elif name != INDEX:
            is_here = hub.is_whole(path / name, listed)
            store.add_file(name, (path / name).read_bytes() if is_here else repository.read_small(name, listed))
    store.entries = with_embedding_named(store.json("config.json"), store.entries)
    return store


def _tensors(path: Path, size: int, repository: hub.Repository) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            header = read_header(file, path.name, size)
    except (FileNotFoundError, TensorbitError):
        header = read_header(repository.header(path.name, size), path.name, size)
    return {name: entry for name, (entry, _) in header.items()}


def _blank_samples(network: Network) -> torch.Tensor:
    if network.modality.task == IMAGES:
        return blank_images(network.store)
    tokens = torch.tensor([[5, 4, 5], [4, 5, 4]])
    if network.modality.causal:
        return tokens
    return torch.stack([tokens, torch.zeros_like(tokens)], -1)  # with their token types


def _check_text(network: Network, request: TextRequest, cluster: bool) -> None:
    kind = request.text.kind
    # Where a model samples no text, its evaluation follows its calibration.
    role = CALIBRATION if request.role == EVALUATION and kind == SELF else request.role
    require_suited(network, kind, SETTING_OF_ROLE[role])
    if kind == "images":
        return
    if "tokenizer.json" not in network.store.files:
        raise TensorbitError(f"{network.label} has no tokenizer. Put its tokenizer.json beside the weights.")
    Vocabulary(network.store)  # refuses a damaged one
    if network.modality.causal and request.length > network.context:
        raise TensorbitError(
            f"sequence_length is {request.length}. Lower it to this model's {network.context} positions."
        )
    if kind == SELF and request.role in LONG_SAMPLED and not cluster:
        require_feasible(network, request.count, request.length, SETTING_OF_ROLE[request.role])


def require_suited(network: Network, kind: str, setting: str) -> None:
    """Refuse a kind of samples that the model does not take."""
    modality = network.modality
    if modality.task == IMAGES:
        suited, advice = ["images"], "a folder of images"
    elif modality.causal:
        suited, advice = ["text", SELF], "a text file, or `self`"
    else:
        suited, advice = ["text"], "a text file"
    if kind not in suited:
        raise TensorbitError(f"{setting} does not suit {network.label}, which {modality.purpose}. Set it to {advice}.")
