"""One model of a known family: its sizes, the names of its tensors, and each block's window and RoPE."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

from tensorbit.errors import TensorbitError
from tensorbit.formats.families import FAMILIES, SLIDING, Config, Rope
from tensorbit.formats.llama import EMBEDDING, HEAD, Shape
from tensorbit.formats.rope import SCALINGS, context_of
from tensorbit.formats.store import Store

T = TypeVar("T")
PLAIN_PREFIX = "model."
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


class Part(NamedTuple):
    """The rows of a module that have one role."""

    module: str  # as its tensors' names begin
    rows: int
    first_row: int = 0
    has_bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}.bias"


def text_config(config: Config) -> Config:
    """That of a multimodal wrapper's language model, or the config itself."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    return {"model_type": f"{config.get('model_type')}_text"} | inner


def blueprint_of(store: Store) -> "Blueprint | None":
    """None for a model of another family."""
    config = store.json("config.json")
    if str(text_config(config).get("model_type")) not in FAMILIES:
        return None
    try:
        return Blueprint(config, store.entries)
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise TensorbitError(f"The config.json of {store.path} is not valid ({error!r}). Mend it.") from error


class Blueprint:
    def __init__(self, whole_config: Config, names: Collection[str]) -> None:
        """`names` are those of the stored tensors."""
        own_config = text_config(whole_config)
        self.is_wrapped = own_config is not whole_config
        self.family = FAMILIES[own_config["model_type"]]
        self.config = config = self.family.defaults | own_config
        self.shape = Shape.of(config)
        self.positions = int(config["max_position_embeddings"])
        self.epsilon = float(config["rms_norm_eps"])
        self.windows = [self._window(block) for block in range(self.shape.blocks)]  # 0 where a block has none
        self.ropes = [self.family.rope(config, block, bool(window)) for block, window in enumerate(self.windows)]
        self.context = max(context_of(rope or {}, self.positions) for rope in self.ropes)

        self.prefix = PLAIN_PREFIX  # of all the text model's tensors but the head
        self.head = HEAD
        self.is_tied = bool(config.get("tie_word_embeddings"))
        if self.is_wrapped:
            self.prefix = _ending_in("embed_tokens.weight", names, EMBEDDING).removesuffix("embed_tokens.weight")
            self.head = _ending_in(HEAD, names, HEAD)
            self.is_tied = self.head not in names
        self.has_own_head = self.head in names or not self.is_tied
        self.embedding = f"{self.prefix}embed_tokens.weight"
        self.final_norm = Part(f"{self.prefix}norm", self.shape.hidden)

    def _window(self, block: int) -> int:
        config = self.config
        listed = config.get("layer_types")
        slides = listed[block] == SLIDING if listed else self.family.slides(config, block)
        return int(config.get("sliding_window") or 0) if slides and self.family.has_window(config) else 0

    @property
    def activation(self) -> str:
        return str(self.config[self.family.activation_key])

    def rotated_width(self, rope: Rope | None) -> int:
        """How many channels of a head RoPE turns."""
        return int(self.shape.width * rope["partial_rotary_factor"]) if rope else 0

    @cached_property
    def obstacle(self) -> str | None:
        """Why only transformers can run this model, if that is so."""
        ropes = [rope for rope in self.ropes if rope]
        if self.config.get("is_causal") is False:
            return "it is no causal language model"
        if self.activation not in ACTIVATIONS:
            return f"its activation is {self.activation}"
        if key := next(filter(self.config.get, self.family.unsupported), None):
            return f"it has {key}"
        if not self.family.rotates_in_part and any(rope["partial_rotary_factor"] != 1 for rope in ropes):
            return "it rotates only a part of each head"
        for rope in ropes:
            if rope["rope_type"] not in SCALINGS or "mrope_section" in rope:
                return f"its RoPE scaling is {rope['rope_type']}"
        return None

    def parts(self, block: int) -> dict[str, Part]:
        """By role."""
        biased = self.family.biased(self.config)
        parts: dict[str, Part] = {}
        for role, name in self.family.modules.items():
            module = f"{self.prefix}layers.{block}.{name}"
            first_row = sum(part.rows for part in parts.values() if part.module == module)
            parts[role] = Part(module, self.shape.of_role(role)[0], first_row, has_bias=role in biased)
        return parts

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that transformers uses for text."""
        table = self.shape.vocabulary, self.shape.hidden
        shapes: dict[str, tuple[int, ...]] = {self.embedding: table}
        for block in range(self.shape.blocks):
            shapes |= self._block_tensors(block)
        shapes[self.final_norm.weight] = (self.shape.hidden,)
        return shapes | {self.head: table} if self.has_own_head else shapes

    def _block_tensors(self, block: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        """A later part of a module gives its shape again, with more rows."""
        for role, part in self.parts(block).items():
            rows = part.first_row + part.rows
            yield part.weight, (rows, *self.shape.of_role(role)[1:])
            if part.has_bias:
                yield part.bias, (rows,)

    def plain_name(self, name: str) -> str:
        """What one of `tensors` is called outside a wrapper."""
        return HEAD if name == self.head else PLAIN_PREFIX + name.removeprefix(self.prefix)

    def norm_offset(self, name: str) -> int:
        """What the model adds to a stored vector before it uses it."""
        return self.family.norm_offset if name.endswith("norm.weight") else 0


def _ending_in(ending: str, names: Collection[str], default: str) -> str:
    return next((name for name in names if name == ending or name.endswith(f".{ending}")), default)


def with_embedding_named(config: Config, tensors: Mapping[str, T]) -> dict[str, T]:
    """A tied table may be saved under the head's name alone. It takes the embedding's, where all else looks for it."""
    family = FAMILIES.get(str(config.get("model_type")))
    is_tied = family and (family.defaults | config).get("tie_word_embeddings")
    if not is_tied or EMBEDDING in tensors or "model.norm.weight" not in tensors:
        return dict(tensors)
    return {EMBEDDING if name == HEAD else name: value for name, value in tensors.items()}
