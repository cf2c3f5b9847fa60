"""A base model with a LoRA adapter merged into it, a tensor at a time, as peft computes it."""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from tensorbit.dtypes import decode, to_stored
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import ADAPTER_CONFIG, NAMED_TEMPLATE, TEKKEN, TOKENIZER_FILES
from tensorbit.formats.llama import HEAD
from tensorbit.formats.store import Store

PREFIX = "base_model.model."
# What follows a module's name in the adapter's tensors, each with its role.
ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "token_rows",
}
SAVED = re.compile(r"(?:\.token_adapter)?\.base_layer(?=\.)|\.modules_to_save(?:\.default)?(?=\.)")
# Settings with which an adapter is no sum of a product and its base's weights.
UNMERGEABLE = {
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on fused experts",
    "use_qalora": "QA-LoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "block-diagonal LoRA",
}
CHANGES_ITS_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to start an adapter
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", TEKKEN)
EMBEDDINGS = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings)\.weight$")


def require_mergeable(settings: dict[str, Any], label: object) -> None:
    kind = str(settings.get("peft_type") or "LORA")
    start = str(settings.get("init_lora_weights")).lower()
    refused = [name for key, name in UNMERGEABLE.items() if settings.get(key)]
    refused += [f"{name}, which changes its base's weights too" for name in CHANGES_ITS_BASE if start.startswith(name)]
    if kind.upper() != "LORA" or refused:
        raise TensorbitError(
            f"{label} is an adapter of a kind that cannot be merged here: {refused[0] if refused else kind}. "
            "Use LoRA, rsLoRA or DoRA, or merge it with peft's merge_and_unload() and save that to a new folder."
        )


def has_own_vocabulary(names: Any) -> bool:
    return any(name in names for name in VOCABULARIES)


class Adapted(Store):
    def __init__(self, base: Store, adapter: Store) -> None:
        super().__init__(adapter.path, base.format, dict(base.entries), _joined_files(base, adapter), notes=base.notes)
        self.base = base
        self.adapter = adapter
        self.mapper = base.mapper
        self.settings = adapter.json(ADAPTER_CONFIG)
        require_mergeable(self.settings, adapter.path)
        self.copied: dict[str, str] = {}  # a head that is no longer tied, with the base's tensor that it starts from
        self.saved: dict[str, str] = {}  # tensors that the adapter holds whole, each with its name there
        self.changes: dict[str, dict[str, str]] = defaultdict(dict)  # the adapter's tensors for a module, by role
        self.modules: dict[str, str] = {}  # the adapter's name for each of those modules
        self._plain_names = {_plain(name): name for name in base.entries}
        self.embedding = next(filter(EMBEDDINGS.search, base.entries), "")
        config = base.json("config.json")
        if HEAD not in self._plain_names and self.embedding:  # it is tied
            self._plain_names[HEAD] = HEAD
            self.copied[HEAD] = self.embedding
            self.entries[HEAD] = base.entries[self.embedding]
        for name in adapter.entries:
            self._take(name)
        self._settle_tables(config)
        for module in self.changes:
            self._require_fit(module)

    def _take(self, name: str) -> None:
        own_name = name.removeprefix(PREFIX)
        for ending, role in ROLES.items():
            if own_name.endswith(f".{ending}"):
                own_module = own_name.removesuffix(f".{ending}")
                module = self._in_base(f"{own_module}.weight").removesuffix(".weight")
                self.changes[module][role] = name
                self.modules[module] = own_module
                return
        target = self._in_base(SAVED.sub("", own_name))
        self.saved[target] = name
        self.entries[target] = replace(self.entries[target], shape=self.adapter.entries[name].shape)

    def _in_base(self, name: str) -> str:
        if _plain(name) not in self._plain_names:
            raise TensorbitError(
                f"{self.path} changes {name}, which its base {self.base.path} lacks. "
                "Name the right one as `base_model`, or merge it with peft's merge_and_unload()."
            )
        return self._plain_names[_plain(name)]

    def _settle_tables(self, config: dict[str, Any]) -> None:
        """A tied head stays so, unless peft has trained it or the embedding apart from the other."""
        if not self.embedding:
            return
        head = self._plain_names[HEAD]
        trained = self.settings.get("modules_to_save") or ()
        apart = [
            table
            for table in (self.embedding, head)
            if table.removesuffix(".weight").endswith(tuple(trained))
            or self.changes.get(table.removesuffix(".weight"), {}).keys() - {"token_rows"}
        ]
        text_config = config.get("text_config") or config
        if apart and not self.settings.get("ensure_weight_tying"):
            config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False
            if head in self.copied and head not in self.saved:  # the embedding as it was, with any new rows
                self._require_same_rows(head)
        elif head in self.copied:
            del self.entries[head]
            self.changes.pop(head.removesuffix(".weight"), None)
        text_config["vocab_size"] = self.entries[self.embedding].shape[0]
        if config != self.base.json("config.json"):
            self.add_file("config.json", json.dumps(config, indent=2).encode())

    def _require_same_rows(self, head: str) -> None:
        if self.entries[head].shape != self.entries[self.embedding].shape:
            raise TensorbitError(
                f"{self.path} has a larger embedding than its base, and no head for the new tokens. "
                "Save it again with save_embedding_layers=True."
            )

    def _require_fit(self, module: str) -> None:
        shapes = {role: self.adapter.entries[name].shape for role, name in self.changes[module].items()}
        weight_shape = self.entries[f"{module}.weight"].shape
        for first, second in (("a", "b"), ("embedding_a", "embedding_b")):
            if first not in shapes and second not in shapes:
                continue
            a, b = shapes.get(first, ()), shapes.get(second, ())
            fits = len(a) == len(b) == 2 and a[0] == b[1] and sorted((b[0], a[1])) == sorted(weight_shape)
            if not fits or ("b_bias" in shapes and f"{module}.bias" not in self.entries):
                raise TensorbitError(
                    f"{self.path} does not fit {module} of {self.base.path}, which has the shape {list(weight_shape)}. "
                    "Name its own base as `base_model`."
                )

    def read(self, name: str) -> np.ndarray:
        module, _, kind = name.rpartition(".")
        roles = self.changes.get(module, {})
        is_changed = bool(roles) if kind == "weight" else "b_bias" in roles
        if name in self.saved:
            values = self._adapter_tensor(self.saved[name])
        elif is_changed:
            values = decode(self.base.read(self.copied.get(name, name)), self.entries[name].dtype)
        else:
            return self.base.read(self.copied.get(name, name))
        if is_changed:
            tensors = {role: self._adapter_tensor(own_name) for role, own_name in roles.items()}
            values = self._merged(module, values, tensors) if kind == "weight" else self._bias(module, values, tensors)
        dtype = self.entries[name].dtype
        return to_stored(np.ascontiguousarray(values, np.float32), dtype)

    def _adapter_tensor(self, name: str) -> np.ndarray:
        return decode(self.adapter.read(name), self.adapter.entries[name].dtype).astype(np.float32, copy=False)

    def _merged(self, module: str, weight: np.ndarray, tensors: dict[str, np.ndarray]) -> np.ndarray:
        """W + scale B A. DoRA then gives each output's weights the length that it has learnt."""
        if "token_rows" in tensors:
            weight = weight.copy()
            weight[self._trained_tokens(module)] = tensors["token_rows"]
        a = tensors.get("a", tensors.get("embedding_a"))
        b = tensors.get("b", tensors.get("embedding_b"))
        if a is None or b is None:
            return weight
        # An embedding is [inputs, outputs], as GPT-2's layers are.
        is_conv1d = re.search(r"\.c_(attn|proj|fc)$", module) and self.settings.get("fan_in_fan_out")
        transposed = "embedding_a" in tensors or is_conv1d or weight.shape != (len(b), a.shape[1])
        merged = (self._scale(module, len(a)) * b) @ a
        merged += weight.T if transposed else weight
        if "magnitude" in tensors:
            merged *= (tensors["magnitude"] / np.linalg.norm(merged, axis=1))[:, None]
        return merged.T if transposed else merged

    def _bias(self, module: str, bias: np.ndarray, tensors: dict[str, np.ndarray]) -> np.ndarray:
        return bias + self._scale(module, len(tensors["a"])) * tensors["b_bias"]

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", self.modules[module]))
        alpha = next(own, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _trained_tokens(self, module: str) -> list[int]:
        tokens = self.settings["trainable_token_indices"]
        if isinstance(tokens, dict):
            return next(listed for key, listed in tokens.items() if self.modules[module].endswith(key))
        return tokens


def _plain(name: str) -> str:
    """transformers' names for a model's modules have other prefixes than some checkpoints have."""
    return re.sub(r"^((model|transformer|language_model|bert|roberta)\.)+", "", name)


def _joined_files(base: Store, adapter: Store) -> dict[str, Any]:
    """The adapter's tokenizer replaces the base's. Its config.json, if it has one, may be its quantized base's."""
    files = dict(base.files)
    if has_own_vocabulary(adapter.files):
        of_tokenizer = (*TOKENIZER_FILES, TEKKEN)
        files = {
            name: read for name, read in files.items() if name not in of_tokenizer and not NAMED_TEMPLATE.match(name)
        }
    own = {name: read for name, read in adapter.files.items() if name not in (ADAPTER_CONFIG, "config.json")}
    if "README.md" in files and "license" not in own.get("README.md", bytes)().decode(errors="replace")[:2000]:
        own.pop("README.md", None)  # peft's own card names no licence, and the base's still holds
    return files | own
