"""The families of decoders that the GGUF and MLX exports, the folding of factors and the compiled step know.

A family is one row of `FAMILIES`, which says where it differs from Llama. `blueprint.py` applies a row to one model.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorbit.formats.rope import rope_settings

Config = dict[str, Any]
Rope = dict[str, Any]  # as `rope_settings` gives it

# The module of a block that has each role. Roles that share a module are its rows, in this order.
LLAMA_MODULES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
ATTENTION = ("q", "k", "v", "o")
MLP = ("gate", "up", "down")
SLIDING = "sliding_attention"  # and FULL, in `layer_types`
FULL = "full_attention"


@dataclass(frozen=True)
class InLlamaCpp:
    """How llama.cpp runs a family."""

    architecture: str
    interleaves: bool = False  # whether it rotates neighbouring rows of a head, where transformers rotates its halves
    scalings: tuple[str, ...] = ("default", "linear", "dynamic", "yarn")  # of RoPE
    sliding_period: int = 0  # if it slides a window: in all blocks but each so manyth
    needs_window_key: bool = False  # whether older releases refuse a file without one, even if nothing slides
    plain_period: int = 0  # if each so manyth block has no RoPE
    obstacle: Callable[[Config], str | None] = lambda config: None  # a further reason why it cannot run a model


@dataclass(frozen=True)
class InMlx:
    """How mlx-lm runs a family."""

    slides: bool = False  # whether it follows `layer_types`, or the pattern that stands for them
    obstacle: Callable[[Config], str | None] = lambda config: None


@dataclass(frozen=True)
class Family:
    defaults: Config  # what transformers assumes where a config.json is silent
    llama_cpp: InLlamaCpp
    mlx: InMlx = field(default_factory=InMlx)
    modules: Mapping[str, str] = field(default_factory=lambda: LLAMA_MODULES)
    biased: Callable[[Config], Collection[str]] = lambda config: ()  # roles. transformers ignores any other's bias.
    slides: Callable[[Config, int], bool] = lambda config, block: False  # unless the config has `layer_types`
    has_window: Callable[[Config], bool] = lambda config: False
    rope: Callable[[Config, int, bool], Rope | None] = lambda config, block, slides: rope_settings(config)
    rotates_in_part: bool = False  # whether it follows `partial_rotary_factor`
    activation_key: str = "hidden_act"
    norm_offset: int = 0  # which a norm adds to its weight
    scales_embedding: bool = False  # by the root of its width
    query_scale_key: str | None = None  # of the number whose root divides the scores, in place of a head's width
    unsupported: tuple[str, ...] = ()  # keys that none of our back ends follows, if they are set


def _biased_by_flags(config: Config) -> list[str]:
    return [*ATTENTION * bool(config.get("attention_bias")), *MLP * bool(config.get("mlp_bias"))]


def _attention_biased(config: Config) -> Collection[str]:
    return ATTENTION if config.get("attention_bias") else ()


def _bias_obstacle(config: Config) -> str | None:
    return "its attention has biases" if config.get("attention_bias") else None


_SIZES_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
_USUAL = {"hidden_act": "silu", "rms_norm_eps": 1e-6}

LLAMA = Family(
    defaults={**_USUAL, **_SIZES_7B, "vocab_size": 32000, "max_position_embeddings": 2048},
    llama_cpp=InLlamaCpp("llama", interleaves=True, scalings=(*InLlamaCpp.scalings, "llama3")),
    biased=_biased_by_flags,
)

MISTRAL = Family(
    defaults=LLAMA.defaults
    | {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    llama_cpp=LLAMA.llama_cpp,
    slides=lambda config, block: True,
    has_window=lambda config: True,
)


def _qwen2_obstacle(config: Config) -> str | None:
    usual = config["hidden_size"] // config["num_attention_heads"]
    return "it has a head_dim of its own" if (config.get("head_dim") or usual) != usual else None


QWEN2 = Family(
    defaults=_USUAL
    | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    llama_cpp=InLlamaCpp("qwen2", obstacle=_qwen2_obstacle),
    mlx=InMlx(obstacle=_qwen2_obstacle),
    biased=lambda config: ("q", "k", "v"),
    slides=lambda config, block: block >= config["max_window_layers"],
    has_window=lambda config: bool(config.get("use_sliding_window")),
)

QWEN3 = replace(
    QWEN2,
    defaults=QWEN2.defaults | {"head_dim": 128},
    llama_cpp=InLlamaCpp("qwen3", obstacle=_bias_obstacle),
    mlx=InMlx(obstacle=_bias_obstacle),
    modules=LLAMA_MODULES | HEAD_NORMS,
    biased=_attention_biased,
)


def _smollm3_rotates(config: Config, block: int) -> bool:
    if listed := config.get("no_rope_layers"):  # despite its name, 1 stands for a block with RoPE
        return bool(listed[block])
    return (block + 1) % config["no_rope_layer_interval"] != 0


SMOLLM3 = Family(
    defaults=_USUAL
    | {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4}
    | {"tie_word_embeddings": True},
    llama_cpp=InLlamaCpp("smollm3", interleaves=True, plain_period=4),
    mlx=InMlx(slides=True),
    biased=_biased_by_flags,
    slides=lambda config, block: bool(config.get("use_sliding_window")) and not _smollm3_rotates(config, block),
    has_window=lambda config: True,
    rope=lambda config, block, slides: rope_settings(config) if _smollm3_rotates(config, block) else None,
)


def _gemma3_rope(config: Config, block: int, slides: bool) -> Rope:
    """Older configs give the sliding blocks only a base, and scale the others."""
    by_kind = config.get("rope_parameters") or {}
    if slides:
        return rope_settings({"rope_theta": config["rope_local_base_freq"], "rope_scaling": by_kind.get(SLIDING)})
    scaling = (by_kind.get(FULL) or {}) | (config.get("rope_scaling") or {})
    return rope_settings({"rope_theta": config["rope_theta"], "rope_scaling": scaling})


def _gemma3_obstacle(config: Config) -> str | None:
    is_27b = config["num_hidden_layers"] == 62
    assumed = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    if config["query_pre_attn_scalar"] != assumed:
        return f"its query_pre_attn_scalar is {config['query_pre_attn_scalar']}, and llama.cpp's is {assumed}"
    return _bias_obstacle(config)


GEMMA3 = Family(
    defaults={"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "vocab_size": 262208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    | {"max_position_embeddings": 131072, "sliding_window": 4096, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rms_norm_eps": 1e-6}
    | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    llama_cpp=InLlamaCpp("gemma3", scalings=("default", "linear"), sliding_period=6, obstacle=_gemma3_obstacle),
    mlx=InMlx(slides=True, obstacle=_bias_obstacle),
    modules=LLAMA_MODULES
    | HEAD_NORMS
    | {"attention_output_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
    | {"mlp_output_norm": "post_feedforward_layernorm"},
    biased=_attention_biased,
    slides=lambda config, block: (block + 1) % config["sliding_window_pattern"] != 0,
    has_window=lambda config: True,
    rope=_gemma3_rope,
    activation_key="hidden_activation",
    norm_offset=1,
    scales_embedding=True,
    query_scale_key="query_pre_attn_scalar",
    unsupported=("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"),
)


def _phi3_rope(config: Config, block: int, slides: bool) -> Rope:
    rope = rope_settings(config)
    return rope | {"rope_type": "longrope"} if rope["rope_type"] in ("su", "yarn") else rope  # its earlier names


PHI3 = Family(
    defaults=_USUAL | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    llama_cpp=InLlamaCpp("phi3", scalings=("default", "longrope"), needs_window_key=True),
    modules=LLAMA_MODULES | dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(MLP[:2], "mlp.gate_up_proj"),
    slides=lambda config, block: True,
    has_window=lambda config: True,
    rope=_phi3_rope,
    rotates_in_part=True,
)

# By config.json's `model_type`.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "smollm3": SMOLLM3,
    "gemma3_text": GEMMA3,
    "phi3": PHI3,
}
