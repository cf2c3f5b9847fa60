"""A checkpoint in FP8, read as 16-bit weights, and one whose config only claims that it is quantized."""

import json
from dataclasses import replace

import numpy as np

from tensorbit.dtypes import PACKABLE, decode, to_stored, to_torch
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.pattern import ceil_div

FP8 = ("fp8", "fp8_e5m2")
SCALES = ("_scale_inv", "_scale")  # after a weight's name. Despite the first's name, both multiply it.
OTHER_SCALES = (".input_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale", ".input_scale_ub")
KEY = "quantization_config"


def unquantized(store: Store) -> Store:
    """The store itself, unless it is one of those two. One that is quantized in another way keeps its config."""
    config = store.json("config.json")
    if any(entry.dtype in FP8 for entry in store.entries.values()):
        return _Widened(store)
    if config.get("quantization") and any(entry.dtype == "uint32" for entry in store.entries.values()):
        raise TensorbitError(f"{store.path} is already quantized, for MLX. Use the model that it was made from.")
    matrices = [entry for name, entry in store.entries.items() if "weight" in name and len(entry.shape) > 1]
    has_scales = any("scale" in name.rpartition(".")[2] and "weight" in name for name in store.entries)
    has_integers = any(name.endswith("_blocks") for name in store.entries)
    if config.get(KEY) and all(entry.dtype in PACKABLE for entry in matrices) and not has_scales and not has_integers:
        _drop_key(store, config)
        store.notes.append(f"config.json has a {KEY}, but every weight is a float, so it is ignored.")
    return store


def _drop_key(store: Store, config: dict) -> None:
    plain = {key: value for key, value in config.items() if key not in (KEY, "compression_config")}
    store.add_file("config.json", json.dumps(plain, indent=2).encode())


class _Widened(Store):
    def __init__(self, stored: Store) -> None:
        super().__init__(stored.path, stored.format, files=dict(stored.files), notes=list(stored.notes))
        self.stored = stored
        self.mapper = stored.mapper
        config = stored.json("config.json")
        dtype = "fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16"
        self.scales = {name: self._scale_of(name) for name, entry in stored.entries.items() if entry.dtype in FP8}
        for name, entry in stored.entries.items():
            if name not in self.scales.values() and not name.endswith(OTHER_SCALES):
                self.entries[name] = replace(entry, dtype=dtype) if name in self.scales else entry
        settings = config.get(KEY) or {}
        groups = (settings.get("config_groups") or {}).values()
        blocks = [
            settings.get("weight_block_size"),
            *((group.get("weights") or {}).get("block_structure") for group in groups),
        ]
        self.block = next(filter(None, blocks), None)
        if config:
            _drop_key(self, config)
        self.notes.append(
            "The source is in FP8. The original here is its weights widened to 16 bits, with inputs that are not "
            "rounded. What it had lost by FP8 is not counted."
        )

    def _scale_of(self, name: str) -> str | None:
        """None for weights that were only cast."""
        found = next((name + suffix for suffix in SCALES if name + suffix in self.stored.entries), None)
        if found and self.stored.entries[found].dtype not in PACKABLE:
            raise TensorbitError(f"{found} in {self.path} is no float, as in MXFP8. Start from another checkpoint.")
        if f"{name}_zero_point" in self.stored.entries or f"{name}_scale_2" in self.stored.entries:
            raise TensorbitError(f"{name} in {self.path} has more than a scale. Start from another checkpoint.")
        return found

    def read(self, name: str) -> np.ndarray:
        if name not in self.scales:
            return self.stored.read(name)
        weights = to_torch(self.stored.read(name), self.stored.entries[name].dtype).float()
        if scale_name := self.scales[name]:
            weights *= to_torch(self._spread(scale_name, weights.shape), "fp32")
        dtype = self.entries[name].dtype
        return to_stored(weights, dtype)

    def _spread(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Scales for the whole tensor, for each row, or for each block, as an array that broadcasts to its shape."""
        scales = decode(self.stored.read(name), self.stored.entries[name].dtype)
        scales = scales.reshape(scales.shape + (1,) * (len(shape) - scales.ndim))
        for axis in (-2, -1):
            count: int = scales.shape[axis]
            size = self.block[axis] if self.block else shape[axis] // count
            if count > 1 and ceil_div(shape[axis], max(size, 1)) != count:
                raise TensorbitError(f"{name} in {self.path} does not fit its weights. Fetch the model again.")
            if count > 1:
                scales = scales.take(np.arange(shape[axis]) // size, axis)
        return np.ascontiguousarray(scales)
