"""Refuse a GGUF file that was not made from the source, from its header and a few rows of each tensor."""

import math

import numpy as np
from tokenizers import Tokenizer

from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import text_config
from tensorbit.formats.families import FULL
from tensorbit.formats.gguf.model import SAME, GgufModel, distance

MAKER = "Tensorbit"  # in general.quantized_by
EMBEDDING = "token_embd.weight"
FIRST_NORM = "blk.0.attn_norm.weight"
FIRST_READERS = ("blk.0.attn_q.weight", "blk.0.attn_qkv.weight")
LEAST_SHARED_TOKENS = 0.95  # the converter spells some added tokens in another way
# Rounding to b bits a weight, with its scales, leaves a distance of about 3 / 4^b. This allows ten times that.
ROUNDING = 30
UNRELATED = 1.2  # a distance that not even a row of zeros reaches
# The keys of the metadata that follow the architecture's name, each with its key in config.json.
SETTINGS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
}


def require_same_design(model: GgufModel) -> None:
    """This reads no weights."""
    _require_blocks(model)
    if model.unmatched:
        raise model.another_model(f"the source has no tensor that could be its {model.unmatched[0]}")
    _require_settings(model)
    _require_tokens(model)


def require_same_model(model: GgufModel) -> None:
    require_same_design(model)
    names = {place.name: name for name, place in model.places.items() if name in model.source.entries}
    if EMBEDDING in names:
        _require_embedding(model, names[EMBEDDING])
    if model.file.setting("general.quantized_by", str) != MAKER:  # distillation trains the norms
        _require_norms(model, names)
    if model.blueprint:  # whose every arrangement GgufModel follows, even if pruning has reordered its neurons
        return
    for name_in_file, name in names.items():
        if model.distance(name) > UNRELATED:
            raise TensorbitError(
                f"{model.path} cannot be judged: llama.cpp stores {name} as {name_in_file} in an order or a form "
                "that Tensorbit cannot undo. Use llama-perplexity."
            )


def _require_blocks(model: GgufModel) -> None:
    config = _text_config(model)
    found = model.file.setting(f"{model.file.architecture}.block_count", int)
    expected = config.get("num_hidden_layers") or config.get("n_layer") or found
    if found != expected:
        raise model.another_model(f"it has {found} blocks, and the source {expected}")


def _text_config(model: GgufModel) -> dict:
    """With the settings of RoPE at the top level."""
    config = text_config(model.source.json("config.json"))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return config | (rope.get(FULL) or rope)


def _require_settings(model: GgufModel) -> None:
    """The file is run with the source's config, so it must not ask for another."""
    config = {"factor": 1} | _text_config(model)
    for key, config_key in SETTINGS.items():
        found = model.file.metadata.get(f"{model.file.architecture}.{key}")
        expected = config.get(config_key)
        are_numbers = isinstance(found, int | float) and isinstance(expected, int | float)
        if are_numbers and not math.isclose(found, expected, rel_tol=1e-5):  # type: ignore[arg-type]
            raise model.another_model(f"its {key} is {found:g}, and the source's {expected:g}")


def _require_tokens(model: GgufModel) -> None:
    tokens = model.file.setting("tokenizer.ggml.tokens", list)
    if tokens is None or "tokenizer.json" not in model.files:
        return
    vocabulary = Tokenizer.from_buffer(model.files["tokenizer.json"]()).get_vocab(with_added_tokens=False)
    differing = [number for text, number in vocabulary.items() if tokens[number : number + 1] != [text]]
    if len(differing) > (1 - LEAST_SHARED_TOKENS) * len(vocabulary):
        raise model.another_model(f"{len(differing):,} of its tokens are not the source's")


def _require_embedding(model: GgufModel, name: str) -> None:
    """Nothing is folded into it, and nothing reorders it, so only rounding sets it apart from the source's."""
    bits = 8 * model.file.stored_bytes(EMBEDDING) / max(1, model.file.entries[EMBEDDING].count)
    found = model.distance(name)
    if found > min(SAME + ROUNDING / 4**bits, UNRELATED):
        raise model.another_model(
            f"its embedding differs from the source's by {math.sqrt(found):.0%}, which rounding does not explain"
        )


def _require_norms(model: GgufModel, names: dict[str, str]) -> None:
    """llama.cpp stores them exactly, and a full fine-tune changes them. So do factors that were folded into them."""
    norms = [name for name_in_file, name in names.items() if name_in_file.endswith("norm.weight")]
    changed = [name for name in norms if not np.allclose(*model.samples(name), rtol=1e-3, atol=1e-6)]
    if len(changed) > len(norms) / 2 and not _is_folded(model, names):
        raise model.another_model("its norms differ from the source's, as those of another fine-tune do")


def _is_folded(model: GgufModel, names: dict[str, str]) -> bool:
    """Whether the first layer's columns make up for what the norm before it has gained."""
    reader = next((names[name] for name in FIRST_READERS if name in names), None)
    if reader is None or FIRST_NORM not in names or model.places[reader].transposed:
        return False
    found_norm, norm = model.samples(names[FIRST_NORM])
    found, expected = model.samples(reader)
    return distance(found * found_norm, expected * norm) < distance(found * norm, expected * norm)
