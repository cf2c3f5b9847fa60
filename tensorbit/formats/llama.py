"""The sizes of a decoder that is built as Llama is, from its config alone."""

from dataclasses import dataclass
from typing import Any

from tensorbit.formats.families import LLAMA_MODULES

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MAX_BLOCKS = 4096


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

    def of_role(self, role: str) -> tuple[int, ...]:
        """The shape of a block's weight that has one of the roles in families.py."""
        queries = self.heads * self.width
        keys = self.kv_heads * self.width
        shapes = {
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            "o": (self.hidden, queries),
            "gate": (self.inner, self.hidden),
            "up": (self.inner, self.hidden),
            "down": (self.hidden, self.inner),
            "q_norm": (self.width,),
            "k_norm": (self.width,),
        }
        return shapes.get(role, (self.hidden,))

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Give the shape of each tensor of a Llama with tied embeddings and no biases."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.hidden)}
        for block in range(self.blocks):
            for role, module in LLAMA_MODULES.items():
                shapes[f"model.layers.{block}.{module}.weight"] = self.of_role(role)
        shapes["model.norm.weight"] = (self.hidden,)
        return shapes
