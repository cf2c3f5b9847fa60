"""A model's tokenizer, chat template and end tokens, without transformers."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from tensorbit.errors import TensorbitError, as_text, first_line
from tensorbit.formats.blueprint import text_config
from tensorbit.formats.checkpoint import NAMED_TEMPLATE
from tensorbit.formats.store import Store

if TYPE_CHECKING:
    from jinja2 import Template

Item = TypeVar("Item", int, str)
PLACEHOLDER = "\u241fwords\u241f"  # stands for a message, to show what a template writes around one
NO_THINKING = {"enable_thinking": False}  # a reasoning model would spend a short answer on its thoughts
TEMPLATE_FILES = "chat_template.jinja", "chat_template.json"  # the second is a multimodal processor's
PIECE = 8192  # characters of a long text that are tokenized at a time, to count its tokens
TOKENS_AT_A_CUT = 128  # at most, that cutting a text in two adds


class Vocabulary:
    def __init__(self, store: Store) -> None:
        if "tokenizer.json" not in store.files:
            raise TensorbitError(f"{store.path} has no tokenizer. Name the source model's folder with --tokenizer.")
        self.store = store
        try:
            self.tokenizer = Tokenizer.from_buffer(store.files["tokenizer.json"]())
        except ValueError as error:
            raise TensorbitError(f"The tokenizer.json of {store.path} is damaged: {first_line(error)}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.settings = store.json("special_tokens_map.json") | store.json("tokenizer_config.json")
        self.special_tokens: dict[str, str] = {}  # such as bos_token
        for key, value in self.settings.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                self.special_tokens[key] = text
        self._add_listed_tokens()
        self._follow_llama_settings()
        eos_ids = self._special_ids("eos")
        start_ids = self._special_ids("bos") or eos_ids or [0]
        self.ends = set(eos_ids)
        self.start = start_ids[0]

    def _add_listed_tokens(self) -> None:
        """Add the tokens that only the tokenizer's settings list, which transformers keeps whole too."""
        tokens = []
        try:
            listed = self.settings.get("added_tokens_decoder") or {}
            for _, fields in sorted(listed.items(), key=lambda item: int(item[0])):
                tokens.append(AddedToken(**{key: value for key, value in fields.items() if key != "__type"}))
        except (AttributeError, TypeError, ValueError) as error:
            raise TensorbitError(
                f"The added_tokens_decoder of {self.store.path} is damaged. Fetch it again."
            ) from error
        for text in self.special_tokens.values():
            if self.tokenizer.token_to_id(text) is not None:
                tokens.append(AddedToken(text, special=True))
        present = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        for token in tokens:
            if token.content not in present:
                self.tokenizer.add_tokens([token])
                present.add(token.content)

    def _follow_llama_settings(self) -> None:
        """transformers places the leading space of Llama 2's tokenizer by its settings, and not by tokenizer.json."""
        has_its_class = str(self.settings.get("tokenizer_class")).removesuffix("Fast") == "LlamaTokenizer"
        is_sentencepiece = getattr(self.tokenizer.model, "byte_fallback", False)
        if not (has_its_class and is_sentencepiece and self.store.json("config.json").get("model_type") == "llama"):
            return
        scheme = "always" if self.settings.get("legacy") else "first"
        if self.settings.get("add_prefix_space") is False:
            scheme = "never"
        self.tokenizer.normalizer = None
        self.tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    def _special_ids(self, role: str) -> list[int]:
        """Return every id that the model's files give for "bos" or "eos"."""
        ids: list[object] = []
        for file in ("generation_config.json", "config.json"):
            config = self.store.json(file)
            value = config.get(f"{role}_token_id", text_config(config).get(f"{role}_token_id"))
            ids += value if isinstance(value, list) else [value]
        ids.append(self.tokenizer.token_to_id(self.special_tokens.get(f"{role}_token", "")))
        return [token for token in ids if type(token) is int and 0 <= token < self.tokenizer.get_vocab_size()]

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=special).ids
        except TypeError as error:  # bytes that the terminal's encoding left undecoded
            raise TensorbitError("The text is not valid Unicode. Give it as UTF-8.") from error

    def enough_of(self, text: str, tokens: int) -> str:
        """Return a start of the text that surely has more than so many tokens, or else all of it.

        Tokenizing takes some hundred bytes for each character, so a text that is far too long is never done whole.
        """
        counted = 0
        for end in range(PIECE, len(text), PIECE):
            counted += len(self.encode(text[end - PIECE : end], special=False)) - TOKENS_AT_A_CUT
            if counted > tokens:
                return text[:end]
        return text

    def piece(self, token: int) -> str:
        """Return a token as the vocabulary spells it. A spare row of the model's table has no spelling."""
        return self.tokenizer.id_to_token(token) or ""

    @cached_property
    def added(self) -> dict[str, int]:
        """The tokens that are never split, by their text."""
        return {added.content: token for token, added in self.tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def special(self) -> frozenset[int]:
        """Those of them that a decoded text leaves out."""
        return frozenset(token for token, added in self.tokenizer.get_added_tokens_decoder().items() if added.special)

    def added_in(self, texts: Collection[str]) -> dict[str, int]:
        return {piece: token for piece, token in self.added.items() if any(piece in text for text in texts)}

    def chat(
        self,
        messages: Sequence[dict[str, Any]],
        reply: bool = True,
        tools: Any = None,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Write a conversation through the model's template. With `reply`, the start of an answer follows it."""
        template = self._tool_template if tools else self._template
        conversation = {"messages": messages, "add_generation_prompt": reply, "tools": tools}
        try:
            return template.render({**self.special_tokens, **(variables or {}), **conversation})
        except Exception as error:
            raise _failed(error) from error

    @cached_property
    def turn(self) -> tuple[str, str] | None:
        """What comes before a user's words, and between them and the answer. None for a model that cannot chat."""
        try:
            before, after = self.chat(placeholder_messages("user"), variables=NO_THINKING).split(PLACEHOLDER)
        except (TensorbitError, ValueError):
            return None
        return before, after

    @cached_property
    def turn_ends(self) -> set[int]:
        """The end tokens, and the one with which the template closes an answer, which some configs forget.

        The last answer's comes first, since gpt-oss closes earlier ones with the token that ends its thoughts.
        """
        last = self._closing_token(("user", "assistant"), 1)
        return self.ends | (last or self._closing_token(("user", "assistant", "user"), 1))

    @cached_property
    def user_turn_ends(self) -> set[int]:
        """The tokens that end a request which the model writes itself."""
        return self.turn_ends | self._closing_token(("user", "assistant"), 0)

    def _closing_token(self, roles: Sequence[str], message: int) -> set[int]:
        """Return the added token that follows one message of a conversation, if there is one."""
        try:
            after = self.chat(placeholder_messages(*roles), reply=False).split(PLACEHOLDER)[message + 1]
        except (TensorbitError, IndexError):
            return set()
        return set(self.encode(after.strip(), special=False)[:1]) & set(self.added.values())

    @cached_property
    def _template(self) -> "Template":
        return _compile(self.template_source())

    @cached_property
    def _tool_template(self) -> "Template":
        return _compile(self.template_source("tool_use"))

    @cached_property
    def templates(self) -> dict[str, str]:
        """By name, as the model's files have them. Most models have only a "default"."""
        jinja_file, processor_file = TEMPLATE_FILES
        files = {found[1]: name for name in self.store.files if (found := NAMED_TEMPLATE.fullmatch(name))}
        if jinja_file in self.store.files:
            files["default"] = jinja_file
        if files:
            label = f"The chat template of {self.store.path}"
            return {name: as_text(self.store.files[file](), label) for name, file in files.items()}
        listed = self.settings.get("chat_template") or self.store.json(processor_file).get("chat_template")
        if isinstance(listed, list):
            listed = {item.get("name"): item.get("template") for item in listed}
        named = listed if isinstance(listed, dict) else {"default": listed}
        return {name: text for name, text in named.items() if isinstance(name, str) and isinstance(text, str)}

    def template_source(self, name: str = "default") -> str:
        """The default serves for a template that is missing."""
        template = self.templates.get(name) or self.templates.get("default")
        if template is None:
            raise TensorbitError(f"{self.store.path} has no chat template. Give plain text, or use an instruct model.")
        return re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", _generation_tag_as_if, template)


def placeholder_messages(*roles: str) -> list[dict[str, str]]:
    return [{"role": role, "content": PLACEHOLDER} for role in roles]


def _compile(source: str) -> "Template":
    """Compile a chat template, to run in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return environment.from_string(source)
    except Exception as error:
        raise _failed(error) from error


def _failed(error: Exception) -> TensorbitError:
    return TensorbitError(f"The model's chat template failed: {first_line(error)}")


def has_template(names: Collection[str], tokenizer_config: dict[str, Any]) -> bool:
    """Return whether a model can chat, from its file names and settings alone."""
    return any(file in names for file in TEMPLATE_FILES) or bool(tokenizer_config.get("chat_template"))


def _generation_tag_as_if(tag: re.Match[str]) -> str:
    """Replace the tag that marks the assistant's text for training, which jinja lacks, by one with no effect."""
    return tag[0].replace("endgeneration", "endif").replace("generation", "if true")


def shared_prefix(sequences: Sequence[Sequence[Item]]) -> list[Item]:
    """Return the tokens, or the characters, with which all the sequences begin."""
    prefix = []
    for items in zip(*sequences, strict=False):
        if len(set(items)) > 1:
            break
        prefix.append(items[0])
    return prefix
