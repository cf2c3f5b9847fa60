"""The tensors of the Llama family, from its config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MAX_BLOCKS = 4096
T = TypeVar("T")
# What transformers assumes where a config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}


@dataclass(frozen=True)
class Shape:
    """The sizes of a model of the Llama family."""

    blocks: int
    hidden: int
    inner: int  # the MLP's width
    heads: int
    kv_heads: int
    width: int  # of one head
    vocabulary: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        """Read a config.json. Raises ValueError if no model can have its sizes."""
        hidden = config["hidden_size"]
        heads = config["num_attention_heads"]
        shape = cls(
            blocks=config["num_hidden_layers"],
            hidden=hidden,
            inner=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            width=config.get("head_dim") or hidden // heads,
            vocabulary=config["vocab_size"],
        )
        sizes = vars(shape).values()
        if not all(type(size) is int and size > 0 for size in sizes) or heads % shape.kv_heads or shape.width % 2:
            raise ValueError(f"impossible sizes {shape}")
        if shape.blocks > MAX_BLOCKS:
            raise ValueError(f"{shape.blocks} blocks")
        return shape

    def tensors(self, head_norms: bool = False) -> dict[str, tuple[int, ...]]:
        """Give the shape of each tensor of a model with tied embeddings and no biases."""
        queries = self.heads * self.width
        keys = self.kv_heads * self.width
        block: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        if head_norms:
            block |= {"self_attn.q_norm": (self.width,), "self_attn.k_norm": (self.width,)}
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.hidden)}
        for index in range(self.blocks):
            shapes |= {f"model.layers.{index}.{layer}.weight": shape for layer, shape in block.items()}
        shapes["model.norm.weight"] = (self.hidden,)
        return shapes


def has_bias(config: dict[str, Any], layer: str) -> bool:
    """Whether transformers gives a bias to a layer such as `q_proj`. It ignores any other that is stored."""
    family = config["model_type"]
    if family == "qwen2":
        return layer in ("q_proj", "k_proj", "v_proj")
    if layer in ("gate_proj", "up_proj", "down_proj"):
        return family == "llama" and bool(config.get("mlp_bias"))
    return layer.endswith("_proj") and family in ("llama", "qwen3") and bool(config.get("attention_bias"))


def with_embedding_named(config: dict[str, Any], tensors: Mapping[str, T]) -> dict[str, T]:
    """A tied table may be saved under the head's name alone. It takes the embedding's, where all else looks for it."""
    is_tied = str(config.get("model_type")) in DEFAULTS and config.get("tie_word_embeddings")
    if not is_tied or EMBEDDING in tensors or "model.norm.weight" not in tensors:
        return dict(tensors)
    return {EMBEDDING if name == HEAD else name: value for name, value in tensors.items()}


def sliding_windows(config: dict[str, Any], blocks: int) -> list[int]:
    """Return each block's sliding window, or 0 where it has none."""
    if config["model_type"] == "mistral":
        first_sliding = 0
    elif config["model_type"] != "llama" and config.get("use_sliding_window"):
        first_sliding = config["max_window_layers"]
    else:
        return [0] * blocks
    if layer_types := config.get("layer_types"):
        sliding = [layer_types[block] == "sliding_attention" for block in range(blocks)]
    else:
        sliding = [block >= first_sliding for block in range(blocks)]
    window = int(config["sliding_window"] or 0)
    return [window if slides else 0 for slides in sliding]
