"""Build an architecture without its weights, and find its blocks."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorbit.errors import TensorbitError, first_line


def read_config(settings: dict[str, Any]) -> Any:
    """transformers decodes and corrects a config only as it reads one from a folder."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def build_skeleton(settings: dict[str, Any], name: str) -> Any:
    """The transformers model for a config.json: parameters on the meta device, buffers real."""
    import transformers
    from transformers.models.auto import modeling_auto

    kind = str(settings.get("model_type"))
    if settings.get("quantization_config"):
        raise TensorbitError(f"{name} is already quantized. Start from the model before it was quantized.")
    if kind not in transformers.CONFIG_MAPPING:
        cause = "needs its repository's own code, which is never run" if "auto_map" in settings else "is unknown"
        raise TensorbitError(f"The architecture {kind!r} of {name} {cause}. Use one that transformers has.")
    language = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    vision = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.get(kind)
    known = [item for names in (language, vision) if names for item in ([names] if isinstance(names, str) else names)]
    chosen = [item for item in settings.get("architectures") or known if item in known]
    if not chosen or settings.get("is_encoder_decoder"):
        raise TensorbitError(
            f"{name} ({', '.join(map(str, settings.get('architectures') or [kind]))}) cannot be streamed. "
            "Use a causal language model or an image classifier."
        )
    # A whole build on the meta device would leave computed buffers, such as rotary frequencies, empty.
    hook = nn.modules.module.register_module_parameter_registration_hook(_to_meta)
    try:
        config = read_config(settings)
        # transformers may read a config as another architecture's.
        build = (
            transformers.AutoModelForCausalLM.from_config if language else getattr(transformers, chosen[0])._from_config
        )
        model = build(config, dtype=torch.float32, experts_implementation="eager")
    except Exception as error:
        raise TensorbitError(f"transformers cannot build {name} from its config.json: {first_line(error)}") from error
    finally:
        hook.remove()
    return model.eval().requires_grad_(False)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def find_blocks(model: nn.Module, name: str) -> tuple[str, nn.ModuleList]:
    """The list of modules that holds most of the parameters, and its dotted name."""
    lists = [(key, module) for key, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise TensorbitError(f"{name} cannot be streamed: it has no list of blocks. Use a transformer.")
    return max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))
