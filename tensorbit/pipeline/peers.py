"""Identify the GGUF files of `compare_with` and `gguf_base`. A peer is one that a run judges beside its own."""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from tensorbit.errors import TensorbitError, suggest
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.header import part_names
from tensorbit.pipeline.inputs import Inputs
from tensorbit.provenance import ListedFile, PeerIdentity
from tensorbit.storage import local_path

QUANTIZER = "llama-quantize"
TYPE_NAME = re.compile(r"(?:[IT]?Q|B?F|MXFP|NVFP)\d\w*", re.IGNORECASE)
LISTED_TYPE = re.compile(r"^ *\d+ +or +(\w+) *:", re.MULTILINE)  # in that program's help


class Peer(NamedTuple):
    identity: PeerIdentity
    user_files: dict[str, str]  # the sha256 of each, by its path: the file's parts, or the program that makes it


def choose_peers(names: Sequence[str], inputs: Inputs) -> list[Peer]:
    """Each once. Files that share a name are told apart by their folders'."""
    peers = []
    for name in names:
        if (peer := _peer(name, inputs)) not in peers:
            peers.append(peer)
    counts = Counter(peer.identity.name for peer in peers)
    return [_with_folder(peer) if counts[peer.identity.name] > 1 and peer.user_files else peer for peer in peers]


def choose_base(name: str | None, inputs: Inputs) -> Peer | None:
    """The file of `gguf_base`."""
    if name is None:
        return None
    if not local_path(name).is_file():
        raise TensorbitError(f"gguf_base: there is no file {local_path(name)}.")
    path = Path(name).expanduser().absolute()
    entries = GgufFile(path).entries.values()
    if any(entry.ggml_type for entry in entries) or not any(entry.dtype in ("bf16", "fp16") for entry in entries):
        raise TensorbitError(f"gguf_base: {path} is not in 16 bits. Convert the model with --outtype bf16 or f16.")
    return _own_file(path, inputs)


def _with_folder(peer: Peer) -> Peer:
    folder = Path(min(peer.user_files)).parent.name
    return peer._replace(identity=peer.identity.replace(name=f"{folder}/{peer.identity.name}"))


def _peer(name: str, inputs: Inputs) -> Peer:
    if name.startswith("hf://"):
        return Peer(PeerIdentity.model_validate(inputs.remembered(name, partial(_on_the_hub, name))), {})
    if local_path(name).is_file():
        return _own_file(Path(name).expanduser().absolute(), inputs)  # a link keeps its name, as in the Hub's cache
    if TYPE_NAME.fullmatch(name):
        return _to_make(name.upper(), inputs)
    raise TensorbitError(
        f"compare_with: there is no file {local_path(name)}. "
        "Give a GGUF file, hf://OWNER/NAME/FILE, or a type such as Q4_K_M."
    )


def _own_file(path: Path, inputs: Inputs) -> Peer:
    parts = GgufFile(path).paths
    hashes = inputs.hashes(parts)
    files = {part.name: ListedFile(size=part.stat().st_size, etag=hashes[str(part)]) for part in parts}
    return Peer(PeerIdentity(name=parts[0].name, files=files), hashes)


def _on_the_hub(address: str, attempts: int) -> PeerIdentity:
    from tensorbit.hub.containers import parse_address

    repository, file = parse_address(address)
    if not file.lower().endswith(".gguf"):
        raise TensorbitError(f"compare_with: {address} names no GGUF file. Write hf://OWNER/NAME/FILE.gguf.")
    files = {part: repository.describe(part, attempts) for part in part_names(file)}
    first = min(files)
    revision = files[first].revision or repository.revision
    return PeerIdentity(name=f"{repository.name}/{first}", files=files, repository=repository.name, revision=revision)


def _to_make(type_name: str, inputs: Inputs) -> Peer:
    program = shutil.which(QUANTIZER)
    if program is None:
        raise TensorbitError(
            f"compare_with: making a {type_name} file takes llama.cpp's {QUANTIZER}, which is not on the PATH. "
            "Put it there, or give a GGUF file."
        )
    types = _listed_types(program)
    if type_name not in types:
        raise TensorbitError(f"compare_with: {program} has no type {type_name}. {suggest(type_name, types)}")
    hashes = inputs.hashes([Path(program).absolute()])
    (sha256,) = hashes.values()
    return Peer(PeerIdentity(name=type_name, quantizer=sha256), hashes)


@cache
def _listed_types(program: str) -> list[str]:
    printed = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace")
    types = LISTED_TYPE.findall(printed.stdout + printed.stderr)
    if not types:
        raise TensorbitError(f"compare_with: `{program} --help` lists no types. Check that it runs.")
    return types
