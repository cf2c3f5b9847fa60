"""What llama.cpp must know of a model: its sizes, its rotary embedding, and the names and row order of its tensors."""

import math

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType, get_tensor_name_map

from tensorbit.errors import TensorbitError
from tensorbit.formats.llama import DEFAULTS, HEAD, Shape, has_bias, sliding_windows
from tensorbit.formats.rope import SCALINGS, frequencies, rope_settings
from tensorbit.formats.store import Store, require_tensors
from tensorbit.models import tasks

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # llama.cpp reads none of these from a file


def refusal(store: Store, cause: str) -> TensorbitError:
    return TensorbitError(f"{store.source_name or store.path} cannot be exported as GGUF: {cause}. Use another target.")


class Architecture:
    def __init__(self, store: Store) -> None:
        config = store.json("config.json")
        self.family = str(config.get("model_type"))
        if self.family not in ARCHITECTURES:
            raise refusal(store, f"it is a {self.family} model, and we write only {', '.join(ARCHITECTURES)}")
        self.store = store
        self.config = DEFAULTS[self.family] | config
        self.kind = ARCHITECTURES[self.family]
        self.name = MODEL_ARCH_NAMES[self.kind]
        self.shape = Shape.of(self.config)
        self.rope = rope_settings(self.config)
        self.positions = int(self.config["max_position_embeddings"])
        if cause := self._obstacle():
            raise refusal(store, cause)
        require_tensors([name for name in self.tensor_names() if name not in store.entries], store.path)

    def _obstacle(self) -> str | None:
        config = self.config
        scaling = self.rope["rope_type"]
        if tasks.task_of(config, self.store.files) != tasks.LANGUAGE or config.get("is_causal") is False:
            return "it is no causal language model"
        if config.get("hidden_act", "silu") != "silu":
            return f"its activation is {config['hidden_act']}, and llama.cpp's is silu"
        if self.family == "qwen3" and config.get("attention_bias"):
            return "llama.cpp's Qwen3 has no biases"
        if self.family == "qwen2" and self.shape.heads * self.shape.width != self.shape.hidden:
            return "llama.cpp's Qwen2 has no head_dim of its own"
        if self.rope["partial_rotary_factor"] != 1:
            return "it rotates only a part of each head"
        if scaling not in SCALINGS or (scaling == "llama3" and self.kind != MODEL_ARCH.LLAMA):
            return f"its RoPE scaling is {scaling}"
        for key, usual in FIXED_YARN.items():
            if scaling == "yarn" and self.rope.get(key) not in (None, usual):
                return f"its YaRN has a {key} of its own"
        return None

    @property
    def context(self) -> int:
        """llama.cpp slides no window in these families, so it agrees with the source only within the first."""
        windows = [window for window in sliding_windows(self.config, self.shape.blocks) if window]
        return min([self.positions, *windows])

    def tensor_names(self) -> dict[str, str]:
        """llama.cpp's name for each tensor that transformers uses."""
        names = list(self.shape.tensors(head_norms=self.family == "qwen3"))
        names += [name.replace(".weight", ".bias") for name in names if has_bias(self.config, name.split(".")[-2])]
        if HEAD in self.store.entries or not self.config.get("tie_word_embeddings"):
            names.append(HEAD)
        name_map = get_tensor_name_map(self.kind, self.shape.blocks)
        return {name: str(name_map.get_name(name, try_suffixes=(".weight", ".bias"))) for name in names}

    def in_row_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        """transformers rotates a head's two halves against each other, and llama.cpp's Llama rotates neighbours."""
        if self.kind != MODEL_ARCH.LLAMA or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        halves = rows.reshape(-1, 2, self.shape.width // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def rope_divisors(self) -> np.ndarray | None:
        """How much Llama 3's scaling slows each frequency, which llama.cpp takes as a tensor."""
        if self.rope["rope_type"] != "llama3":
            return None
        scaled, _ = frequencies(self.rope, self.shape.width, self.positions)
        unscaled, _ = frequencies(self.rope | {"rope_type": "default"}, self.shape.width, self.positions)
        return unscaled / scaled

    def describe(self, writer: GGUFWriter) -> None:
        shape = self.shape
        writer.add_block_count(shape.blocks)
        writer.add_context_length(self.context)
        writer.add_embedding_length(shape.hidden)
        writer.add_feed_forward_length(shape.inner)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.width)
        writer.add_value_length(shape.width)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_layer_norm_rms_eps(float(self.config.get("rms_norm_eps", 1e-6)))
        writer.add_rope_dimension_count(shape.width)
        writer.add_rope_freq_base(float(self.rope["rope_theta"]))
        self._describe_scaling(writer)

    def _describe_scaling(self, writer: GGUFWriter) -> None:
        """Dynamic scaling needs nothing, since it begins only beyond the context."""
        scaling = self.rope["rope_type"]
        if scaling not in ("linear", "yarn"):
            return
        original = self.rope.get("original_max_position_embeddings", self.positions)
        factor = float(self.rope.get("factor") or self.positions / original)
        writer.add_rope_scaling_type(RopeScalingType(scaling))
        writer.add_rope_scaling_factor(factor)
        if scaling == "yarn":
            _, gain = frequencies(self.rope, self.shape.width, self.positions)
            usual_gain = 1 + 0.1 * math.log(factor)  # which llama.cpp applies by itself
            writer.add_rope_scaling_orig_ctx_len(original)
            writer.add_rope_scaling_attn_factors(gain / usual_gain)
