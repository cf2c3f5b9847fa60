"""The modules of sentence-transformers that follow the pooling. Each maps a batch of vectors to another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from tensorbit.formats.store import Store

Module = Callable[[Tensor], Tensor]
DEFAULT_ACTIVATION = "torch.nn.modules.activation.Tanh"
# By class. A name in a config is never imported.
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
SENTENCE_VECTOR = "sentence_embedding"


def load_module(store: Store, kind: str, folder: str) -> Module:
    """Raises ValueError with the cause, if the module cannot be run."""
    if kind == "Normalize":
        return partial(functional.normalize, dim=1)
    if kind == "Dropout":
        return nn.Identity()
    if kind == "Dense":
        return _dense(store.json(f"{folder}/config.json"), _weights(store, folder, "linear.weight"))
    if kind == "LayerNorm":
        return _layer_norm(_weights(store, folder, "norm.weight", "norm.bias"))
    raise ValueError(f"its module {kind} is unknown. Dense, LayerNorm, Dropout and Normalize can follow the pooling")


def _weights(store: Store, folder: str, *needed: str) -> dict[str, Tensor]:
    name = f"{folder}/model.safetensors"
    if name not in store.files:
        raise ValueError(f"it lacks {name}. Pickled weights are never loaded, so save it with safetensors")
    try:
        weights = safetensors.torch.load(store.files[name]())
    except SafetensorError:
        weights = {}
    if not set(needed) <= weights.keys():
        raise ValueError(f"{name} is damaged. Fetch it again")
    return {key: weight.float() for key, weight in weights.items()}


def _dense(settings: dict[str, Any], weights: dict[str, Tensor]) -> Module:
    name = str(settings.get("activation_function", DEFAULT_ACTIVATION))
    kind = ACTIVATIONS.get(name.rpartition(".")[2])
    if kind is None or not name.startswith("torch."):
        raise ValueError(f"its Dense module's activation is {name}, and not one of {', '.join(ACTIVATIONS)}")
    if {settings.get(key) or SENTENCE_VECTOR for key in ("module_input_name", "module_output_name")} != {
        SENTENCE_VECTOR
    }:
        raise ValueError("its Dense module does not work on the text's vector")
    activation = kind()

    def dense(vectors: Tensor) -> Tensor:
        here = {key: weight.to(vectors.device) for key, weight in weights.items()}
        result = activation(functional.linear(vectors, here["linear.weight"], here.get("linear.bias")))
        if not settings.get("use_residual"):
            return result
        if "residual.weight" in here:
            return result + functional.linear(vectors, here["residual.weight"])
        return result + vectors

    return dense


def _layer_norm(weights: dict[str, Tensor]) -> Module:
    def layer_norm(vectors: Tensor) -> Tensor:
        weight, bias = (weights[key].to(vectors.device) for key in ("norm.weight", "norm.bias"))
        return functional.layer_norm(vectors, weight.shape, weight, bias)

    return layer_norm
