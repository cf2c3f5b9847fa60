"""Find the module that writes a format. Each offers two functions:

check(store) -> int
    Refuses a model that the format cannot hold, from its config, tokenizer and shapes alone.
    Returns the most bytes that the weights' file takes besides its tensors.
export(store, folder, documents) -> list[str]
    Writes the model, and those small files, into a new folder. Returns notes on what the format could not keep.

That of a target offers a third, through which a run judges the bytes that it ships:

read_back(file, store, threads) -> Store | Predictor
    The weights in the file that was exported from `store`, or the target's own runtime with that file loaded.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from tensorbit.errors import TensorbitError
from tensorbit.formats.store import Store
from tensorbit.targets import TENSORBIT


class Module(NamedTuple):
    name: str
    extra: str = ""
    libraries: tuple[str, ...] = ()  # that the extra installs


_ONNX_LIBRARIES = ("onnx", "onnxruntime", "onnxscript")
MODULES = {
    "hf": Module("hf"),
    "gguf": Module("gguf.writer"),
    "compressed-tensors": Module("compressed_tensors", "compressed-tensors", ("compressed_tensors",)),
    "mlx": Module("mlx"),
    "onnx": Module("onnx.integers", "onnx", _ONNX_LIBRARIES),
    "onnx-fp32": Module("onnx.floats", "onnx", _ONNX_LIBRARIES),
}


def exporter(export_format: str) -> ModuleType:
    module = MODULES[export_format]
    if not all(map(find_spec, module.libraries)):
        raise TensorbitError(
            f"The {export_format} format needs the `{module.extra}` extra. Install tensorbit[{module.extra}]."
        )
    return import_module(f"tensorbit.export.{module.name}")


def made_for(store: Store) -> str:
    """The `target` of the run that made a model."""
    match store.provenance:
        case {"recipe": {"target": str(target)}}:
            return target
    return TENSORBIT.name
