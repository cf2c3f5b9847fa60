"""The tensors of the Llama family, from its config alone."""

from dataclasses import dataclass
from typing import Any

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What transformers assumes where a config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}


@dataclass(frozen=True)
class Shape:
    blocks: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    width: int  # of one head
    vocabulary: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        shape = cls(
            config["num_hidden_layers"],
            hidden,
            config["intermediate_size"],
            heads,
            config.get("num_key_value_heads") or heads,
            config.get("head_dim") or hidden // heads,
            config["vocab_size"],
        )
        sizes = vars(shape).values()
        if not all(type(size) is int and size > 0 for size in sizes) or heads % shape.kv_heads or shape.width % 2:
            raise ValueError(f"impossible sizes {shape}")
        if shape.blocks > 4096:
            raise ValueError(f"{shape.blocks} blocks")
        return shape

    def tensors(self, head_norms: bool = False) -> dict[str, tuple[int, ...]]:
        """What a model with tied embeddings and no biases holds."""
        queries, keys = self.heads * self.width, self.kv_heads * self.width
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
        inside = {f"model.layers.{i}.{key}.weight": size for i in range(self.blocks) for key, size in block.items()}
        return {EMBEDDING: (self.vocabulary, self.hidden), **inside, "model.norm.weight": (self.hidden,)}
