"""What llama.cpp must know of a model: its sizes, its rotary embedding, and the names and row order of its tensors."""

import math

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType, get_tensor_name_map

from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import blueprint_of, text_config
from tensorbit.formats.families import FAMILIES
from tensorbit.formats.rope import frequencies
from tensorbit.formats.store import Store, require_tensors
from tensorbit.models import tasks

FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # llama.cpp reads none of these from a file
CONVERT_FIRST = """Have llama.cpp's converter write its 16-bit file, and name that as the base:
    python convert_hf_to_gguf.py MODEL_FOLDER --outtype bf16 --outfile base.gguf
    tensorbit run --config model=MODEL_FOLDER target=gguf gguf_base=base.gguf max_size=4.5bpw"""


def refusal(store: Store, cause: str, advice: str = "Use another target.") -> TensorbitError:
    return TensorbitError(f"{store.source_name or store.path} cannot be exported as GGUF: {cause}. {advice}")


class Architecture:
    def __init__(self, store: Store) -> None:
        config = store.json("config.json")
        blueprint = blueprint_of(store)
        if tasks.task_of(config, store.files) != tasks.LANGUAGE:
            raise refusal(store, "it is no causal language model")
        if blueprint is None:
            kind = text_config(config).get("model_type")
            raise refusal(store, f"it is a {kind} model, and we describe only {', '.join(FAMILIES)}", CONVERT_FIRST)
        self.store = store
        self.blueprint = blueprint
        self.shape = blueprint.shape
        self.llama_cpp = blueprint.family.llama_cpp
        self.name = self.llama_cpp.architecture
        # Where llama.cpp slides a window, such blocks have a RoPE of their own.
        self.rope = blueprint.family.rope(blueprint.config, 0, False) or {}
        self.sliding_rope = blueprint.family.rope(blueprint.config, 0, True) or {}
        if cause := blueprint.obstacle or self._obstacle() or self.llama_cpp.obstacle(blueprint.config):
            raise refusal(store, cause)
        require_tensors([name for name in blueprint.tensors() if name not in store.entries], store.path)

    def _obstacle(self) -> str | None:
        blueprint = self.blueprint
        family = blueprint.family
        if blueprint.activation != (usual := family.defaults[family.activation_key]):
            return f"its activation is {blueprint.activation}, and llama.cpp's is {usual}"
        if [rope is not None for rope in blueprint.ropes] != self._all_but_each(self.llama_cpp.plain_period):
            return "it leaves RoPE out of other blocks than llama.cpp does"
        if period := self.llama_cpp.sliding_period:
            if any(blueprint.windows) and list(map(bool, blueprint.windows)) != self._all_but_each(period):
                return "it slides a window in other blocks than llama.cpp does"
            if self.sliding_rope["rope_type"] != "default":
                return "it scales the RoPE of its sliding blocks"
        scaling = self.rope["rope_type"]
        if scaling not in self.llama_cpp.scalings:
            return f"its RoPE scaling is {scaling}"
        for key, usual in FIXED_YARN.items():
            if scaling == "yarn" and self.rope.get(key) not in (None, usual):
                return f"its YaRN has a {key} of its own"
        return None

    def _all_but_each(self, period: int) -> list[bool]:
        return [not period or (block + 1) % period != 0 for block in range(self.shape.blocks)]

    @property
    def context(self) -> int:
        """Where llama.cpp slides no window, it agrees with the source only within the first."""
        windows = [] if self.llama_cpp.sliding_period else filter(None, self.blueprint.windows)
        return min([self.blueprint.context, *windows])

    def tensor_names(self) -> dict[str, str]:
        """llama.cpp's name for each tensor that transformers uses for text."""
        (kind,) = (kind for kind, name in MODEL_ARCH_NAMES.items() if name == self.name)
        name_map = get_tensor_name_map(kind, self.shape.blocks)
        return {
            name: str(name_map.get_name(self.blueprint.plain_name(name), try_suffixes=(".weight", ".bias")))
            for name in self.blueprint.tensors()
        }

    def in_row_order(self, name: str, rows: np.ndarray) -> np.ndarray:
        if not self.llama_cpp.interleaves or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        halves = rows.reshape(-1, 2, self.shape.width // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def rope_tensors(self) -> dict[str, np.ndarray]:
        """How much a scaling slows each frequency, where llama.cpp takes that as a tensor."""
        if self.rope["rope_type"] == "longrope":
            kinds = ("long", "short")
            return {f"rope_factors_{kind}.weight": np.array(self.rope[f"{kind}_factor"], np.float32) for kind in kinds}
        if self.rope["rope_type"] != "llama3":
            return {}
        scaled, _ = frequencies(self.rope, self.shape.width, self.blueprint.positions)
        unscaled, _ = frequencies(self.rope | {"rope_type": "default"}, self.shape.width, self.blueprint.positions)
        return {"rope_freqs.weight": unscaled / scaled}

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
        writer.add_layer_norm_rms_eps(self.blueprint.epsilon)
        writer.add_rope_dimension_count(self.blueprint.rotated_width(self.rope))
        writer.add_rope_freq_base(float(self.rope["rope_theta"]))
        if self.llama_cpp.sliding_period and any(self.blueprint.windows):
            writer.add_sliding_window(max(self.blueprint.windows))
            writer.add_rope_freq_base_swa(float(self.sliding_rope["rope_theta"]))
        elif self.llama_cpp.needs_window_key:
            writer.add_sliding_window(0)
        if self.llama_cpp.plain_period:
            writer.add_array(f"{self.name}.attention.rope_pattern", [rope is not None for rope in self.blueprint.ropes])
        self._describe_scaling(writer)

    def _describe_scaling(self, writer: GGUFWriter) -> None:
        """Dynamic scaling needs nothing, since it begins only beyond the context."""
        scaling = self.rope["rope_type"]
        positions = self.blueprint.positions
        original = self.rope.get("original_max_position_embeddings", positions)
        factor = float(self.rope.get("factor") or positions / original)
        _, gain = frequencies(self.rope, self.blueprint.rotated_width(self.rope), positions)
        if scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(scaling))
            writer.add_rope_scaling_factor(factor)
        if scaling == "yarn":
            gain /= 1 + 0.1 * math.log(factor)  # which llama.cpp applies by itself
        if scaling in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(original)
            writer.add_rope_scaling_attn_factors(gain)

    def notes(self) -> list[str]:
        notes = []
        if self.context < self.blueprint.context:
            notes.append(f"llama.cpp has no sliding window for this model, so its context is {self.context} tokens.")
        if self.rope["rope_type"] == "longrope":
            original = self.rope["original_max_position_embeddings"]
            notes.append(
                f"With a context above {original}, llama.cpp takes LongRoPE's long factors even for a short text, "
                f"unlike transformers. The verdict holds for --ctx-size {original} or less."
            )
        if self.blueprint.is_wrapped:
            notes.append("The file holds only the language model. Its vision tower, and any other, is left out.")
        return notes
