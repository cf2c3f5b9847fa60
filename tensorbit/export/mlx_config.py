"""The config.json that mlx-lm needs. It reads the older keys, and has defaults of its own for any that is missing."""

from dataclasses import dataclass

from tensorbit.errors import TensorbitError
from tensorbit.formats.blueprint import Blueprint, blueprint_of, text_config
from tensorbit.formats.families import FAMILIES, FULL, SLIDING, Config, Rope
from tensorbit.formats.store import Store, require_tensors
from tensorbit.models import tasks
from tensorbit.models.vocabulary import Vocabulary

AT_THE_TOP = ("rope_theta", "partial_rotary_factor")
FIXED_SCALING = {"attention_factor": None, "truncate": True}  # mlx-lm reads neither


def _refusal(store: Store, cause: str) -> TensorbitError:
    return TensorbitError(f"{store.source_name or store.path} cannot be exported for MLX: {cause}. Use another target.")


@dataclass(frozen=True)
class MlxConfig:
    store: Store
    blueprint: Blueprint

    @classmethod
    def of(cls, store: Store) -> "MlxConfig":
        """Refuses a model that mlx-lm would run otherwise than transformers."""
        config = store.json("config.json")
        if tasks.task_of(config, store.files) != tasks.LANGUAGE:
            raise _refusal(store, "it is no causal language model")
        blueprint = blueprint_of(store)
        if blueprint is None:
            kind = text_config(config).get("model_type")
            raise _refusal(store, f"it is a {kind} model, and we describe only {', '.join(FAMILIES)}")
        described = cls(store, blueprint)
        if cause := blueprint.obstacle or blueprint.family.mlx.obstacle(blueprint.config) or described._obstacle():
            raise _refusal(store, cause)
        require_tensors([name for name in blueprint.tensors() if name not in store.entries], store.path)
        return described

    def _rope(self, slides: bool) -> Rope:
        return self.blueprint.family.rope(self.blueprint.config, 0, slides) or {}

    def _obstacle(self) -> str | None:
        family = self.blueprint.family
        if self.blueprint.activation != (usual := family.defaults[family.activation_key]):
            return f"its activation is {self.blueprint.activation}, and mlx-lm's is {usual}"
        for key, usual in FIXED_SCALING.items():
            if self._rope(slides=False).get(key, usual) != usual:
                return f"its RoPE scaling sets {key}"
        if "sliding_window_pattern" in family.defaults and self._sliding_period() is None:
            return "it slides a window in other blocks than mlx-lm does"
        if self._rope(slides=True) != self._rope(slides=False) and self._rope(slides=True)["rope_type"] != "default":
            return "it scales the RoPE of its sliding blocks"
        return None

    def _sliding_period(self) -> int | None:
        """If all blocks slide but each so manyth."""
        slides = list(map(bool, self.blueprint.windows))
        period = [*slides, False].index(False) + 1
        return period if slides == [(block + 1) % period != 0 for block in range(len(slides))] else None

    def as_json(self) -> Config:
        blueprint = self.blueprint
        shape = blueprint.shape
        rope = self._rope(slides=False)
        config = {
            key: value for key, value in blueprint.config.items() if key not in ("rope_parameters", "layer_types")
        }
        config |= {key: rope[key] for key in AT_THE_TOP} | {"rope_scaling": None}
        if rope["rope_type"] != "default":
            original = rope.get("original_max_position_embeddings", blueprint.positions)
            scaling = {key: value for key, value in rope.items() if key not in AT_THE_TOP}
            scaling["factor"] = float(rope.get("factor") or blueprint.positions / original)
            config["rope_scaling"] = scaling | {"type": rope["rope_type"], "original_max_position_embeddings": original}
        if "sliding_window_pattern" in blueprint.family.defaults:
            config["sliding_window_pattern"] = self._sliding_period()
            config["rope_local_base_freq"] = self._rope(slides=True)["rope_theta"]
        if blueprint.family.mlx.slides:
            config["layer_types"] = [SLIDING if window else FULL for window in blueprint.windows]
        return config | {
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.width,
            "tie_word_embeddings": not blueprint.has_own_head,
        }

    def generation_config(self) -> Config:
        """mlx-lm ends an answer only at these tokens, so the template's own must be among them."""
        config = self.store.json("generation_config.json")
        if "tokenizer.json" not in self.store.files:
            return config
        return config | {"eos_token_id": sorted(Vocabulary(self.store).turn_ends)}

    def notes(self) -> list[str]:
        blueprint = self.blueprint
        notes = []
        window = min(filter(None, blueprint.windows), default=blueprint.context)
        if window < blueprint.context and not blueprint.family.mlx.slides:
            notes.append(f"mlx-lm has no sliding window for this model, so keep a chat within {window} tokens.")
        if self._rope(slides=False)["rope_type"] == "longrope":
            notes.append(
                "mlx-lm takes LongRoPE's long factors even for a short text, which the verdict does not count."
            )
        if blueprint.is_wrapped:
            notes.append("The folder holds only the language model. Its vision tower, and any other, is left out.")
        return notes
