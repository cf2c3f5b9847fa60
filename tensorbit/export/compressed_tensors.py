"""Export for vLLM and SGLang, as compressed-tensors' `pack-quantized`. Importing this needs that extra."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from torch import Tensor

from tensorbit.compress.inventory import take_inventory
from tensorbit.dtypes import narrow, to_stored, to_torch
from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.export.conversion import Conversion
from tensorbit.export.safetensors_writer import write_safetensors
from tensorbit.export.staging import CONFIG, config_and_tokenizer_files, staged
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.store import Store
from tensorbit.models.network import Network
from tensorbit.targets import COMPRESSED_TENSORS

PACKING = "pack-quantized"
HEADER_BYTES = 64
# What vLLM and SGLang call the layers that they join, and the language model in a wrapper.
RENAMED_BY_SERVERS = (
    (r"\b[qkv]_proj$", "qkv_proj"),
    (r"\b(gate|up)_proj$", "gate_up_proj"),
    (r"\bself\.(query|key|value)$", "output.qkv_proj"),
    (r"\bself\.(query|key|value)$", "self_attn.qkv_proj"),
    (r"^model\.language_model\.", "language_model.model."),
)
ENCODER = re.compile(r"^(\w+\.)*?(?=encoder\.layer\.)")  # what comes before it differs from server to server


def check(store: Store) -> int:
    _require_plain_layers(Network(store))
    return HEADER_BYTES


def _require_plain_layers(network: Network) -> None:
    for layer in network.block_layers():
        if layer.routed:
            cause = "it has experts"
        elif layer.transposed:
            cause = "its layers are Conv1D, and not Linear"
        elif len(layer.sources) > 1 or _in_block(layer.sources[0]) != _in_block(layer.parameter):
            cause = f"transformers renames its {layer.sources[0]} as it loads"
        else:
            continue
        raise TensorbitError(
            f"{network.label} ({network.model.config.model_type}) cannot be exported as compressed-tensors, since "
            f"{cause}. Use target=tensorbit, and `tensorbit export --format hf` for a plain checkpoint."
        )


def _in_block(name: str) -> str:
    """From the block's number on. transformers and the servers all follow a change in what comes before."""
    return re.sub(r"^.*?\.(?=\d+\.)", "", name)


def export(store: Store, folder: Path, documents: dict[str, bytes]) -> list[str]:
    network = Network(store)
    _require_plain_layers(network)
    conversion = Conversion(store, COMPRESSED_TENSORS, take_inventory(network).tables)
    files = config_and_tokenizer_files(store) | documents
    if conversion.storage:
        config = store.json(CONFIG) | {"quantization_config": _quantization_config(conversion, network)}
        files[CONFIG] = json.dumps(config, indent=2).encode()
    entries = {stored: entry for name in store.entries for stored, entry in _entries(conversion, name).items()}
    arrays = (array for name in store.entries for array in _arrays(conversion, name))
    with staged(folder, files) as staging:
        write_safetensors(staging / "model.safetensors", entries, arrays)
    return conversion.notes() + _kernel_notes(conversion)


def read_back(file: Path, store: Store, threads: int) -> Store:
    return _Unpacked(file, store)


class _Unpacked(Store):
    """An export's weights, in the source's type, as vLLM expands them."""

    def __init__(self, file: Path, store: Store) -> None:
        super().__init__(file, COMPRESSED_TENSORS.name, files=store.files, is_export=True)
        self.packed = Checkpoint(file)
        self.entries = {name: Entry(entry.shape, entry.dtype) for name, entry in store.entries.items()}

    def read(self, name: str) -> np.ndarray:
        if name in self.packed.entries:
            return self.packed.read(name)
        entry = self.entries[name]
        words = torch.from_numpy(self.packed.read(f"{name}_packed"))
        scales = to_torch(self.packed.read(f"{name}_scale"), entry.dtype)
        weights = _unpack(words, scales, 32 * words.shape[1] // entry.shape[1], entry.shape)
        return to_stored(weights, entry.dtype)


def _unpack(words: Tensor, scales: Tensor, bits: int, shape: tuple[int, ...]) -> Tensor:
    levels = unpack_from_int32(words, bits, torch.Size(shape))
    return levels * scales.float().repeat_interleave(shape[1] // scales.shape[1], 1)


def _targets(module: str) -> list[str]:
    """A module's name, and a pattern for the servers' names. That matches its own too, or transformers would warn."""
    names = {module}
    for pattern, replacement in RENAMED_BY_SERVERS:
        names |= {re.sub(pattern, replacement, name) for name in names}
    is_in_encoder = bool(ENCODER.match(module))
    if len(names) == 1 and not is_in_encoder:
        return [module]
    any_prefix = r"(.*\.)?" if is_in_encoder else ""
    alternatives = "|".join(re.escape(ENCODER.sub("", name)) for name in sorted(names))
    return [module, f"re:{any_prefix}({alternatives})$"]


def _quantization_config(conversion: Conversion, network: Network) -> dict[str, object]:
    """Each layer is named, since vLLM would match a class such as `Linear` before the parts of a fused layer."""
    layers: dict[tuple[int, int], list[str]] = defaultdict(list)
    ignored = []
    for name, module in network.model.named_modules():
        stored_name = network.sources.get(f"{name}.weight", ("",))[0]
        if storage := conversion.storage.get(stored_name):
            layers[storage.number_format.bits, storage.number_format.group_size] += _targets(name)
        elif isinstance(module, torch.nn.Linear):
            ignored += _targets(name)
    groups = {}
    for index, ((bits, group_size), names) in enumerate(sorted(layers.items())):
        weights = QuantizationArgs(num_bits=bits, type="int", symmetric=True, strategy="group", group_size=group_size)
        groups[f"group_{index}"] = QuantizationScheme(targets=names, weights=weights, format=PACKING)
    config = QuantizationConfig(config_groups=groups, ignore=ignored, format=PACKING, quantization_status="compressed")
    return config.model_dump(mode="json")


def _entries(conversion: Conversion, name: str) -> dict[str, Entry]:
    """The tensors that stand for one of ours, in the order of `_arrays`."""
    entry = conversion.store.entries[name]
    storage = conversion.storage.get(name)
    if storage is None:
        return {name: entry}
    rows, columns = entry.shape
    return {
        f"{name}_packed": Entry((rows, columns * storage.number_format.bits // 32), "int32"),
        f"{name}_scale": Entry((rows, columns // storage.number_format.group_size), entry.dtype),
        f"{name}_shape": Entry((2,), "int64"),
    }


def _arrays(conversion: Conversion, name: str) -> Iterator[np.ndarray]:
    entry = conversion.store.entries[name]
    if name in conversion.storage:
        yield from _packed(conversion, name)
        yield np.array(entry.shape, np.int64)
    elif conversion.takes_factors(name):
        yield narrow(conversion.vector(name), entry.dtype)
    else:
        yield conversion.store.read(name)


def _packed(conversion: Conversion, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The words that hold the levels, and the scales."""
    dtype = conversion.store.entries[name].dtype
    storage = conversion.storage[name]
    bits = storage.number_format.bits
    all_words = []
    all_scales = []
    for rows, expected in conversion.rows(name):
        levels = torch.from_numpy(rows.levels)
        words = pack_to_int32(levels, bits)
        scales = narrow(rows.scales, dtype)
        conversion.require_same(name, _unpack(words, to_torch(scales, dtype), bits, levels.shape).numpy(), expected)
        all_words.append(words.numpy())
        all_scales.append(scales)
    return np.concatenate(all_words), np.concatenate(all_scales)


def _kernel_notes(conversion: Conversion) -> list[str]:
    for name in conversion.storage:
        rows, columns = conversion.store.entries[name].shape
        if columns % 64 or (rows % 128 and columns % 128):
            return [
                f"SGLang refuses a matrix unless its inputs are a multiple of 64, and its inputs or outputs of 128. "
                f"{name} has {columns} and {rows}. vLLM pads it, and transformers loads it."
            ]
    return []
