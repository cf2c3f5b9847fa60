"""A model's tokenizer, chat template and end tokens, without transformers."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import DecodeStream

from tensorbit.errors import TensorbitError, as_text, first_line
from tensorbit.formats.store import Store

if TYPE_CHECKING:
    from jinja2 import Template

PLACEHOLDER = "\u241fwords\u241f"  # stands for a message, to show what a template writes around one
NO_THINKING = {"enable_thinking": False}  # a reasoning model would spend a short answer on its thoughts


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

    def _special_ids(self, role: str) -> list[int]:
        """Return every id that the model's files give for "bos" or "eos"."""
        ids: list[object] = []
        for file in ("generation_config.json", "config.json"):
            value = self.store.json(file).get(f"{role}_token_id")
            ids += value if isinstance(value, list) else [value]
        ids.append(self.tokenizer.token_to_id(self.special_tokens.get(f"{role}_token", "")))
        return [token for token in ids if type(token) is int and 0 <= token < self.tokenizer.get_vocab_size()]

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=special).ids
        except TypeError as error:  # bytes that the terminal's encoding left undecoded
            raise TensorbitError("The text is not valid Unicode. Give it as UTF-8.") from error

    def piece(self, token: int) -> str:
        """Return a token as the vocabulary spells it. A spare row of the model's table has no spelling."""
        return self.tokenizer.id_to_token(token) or ""

    def chat(self, messages: Sequence[dict[str, Any]], reply: bool = True, tools: Any = None, **options: Any) -> str:
        """Write a conversation through the model's template. With `reply`, the start of an answer follows it."""
        template = self._template
        try:
            return template.render(
                messages=messages, add_generation_prompt=reply, tools=tools, **self.special_tokens, **options
            )
        except Exception as error:
            raise _failed(error) from error

    @cached_property
    def turn(self) -> tuple[str, str] | None:
        """What comes before a user's words, and between them and the answer. None for a model that cannot chat."""
        try:
            before, after = self.chat([{"role": "user", "content": PLACEHOLDER}], **NO_THINKING).split(PLACEHOLDER)
        except (TensorbitError, ValueError):
            return None
        return before, after

    @cached_property
    def turn_ends(self) -> set[int]:
        """The end tokens, and those with which the template closes a turn, which some configs forget."""
        ends = set(self.ends)
        added = self.tokenizer.get_added_tokens_decoder()
        with suppress(TensorbitError):
            text = self.chat([{"role": role, "content": PLACEHOLDER} for role in ("user", "assistant")], reply=False)
            for after_message in text.split(PLACEHOLDER)[1:]:
                tokens = self.encode(after_message.strip(), special=False)
                if tokens and tokens[0] in added:
                    ends.add(tokens[0])
        return ends

    @cached_property
    def _template(self) -> "Template":
        """The chat template, compiled to run in a sandbox."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        source = self.template_source()
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            return environment.from_string(source)
        except Exception as error:
            raise _failed(error) from error

    def template_source(self) -> str:
        template = self.settings.get("chat_template")
        if "chat_template.jinja" in self.store.files:
            template = as_text(self.store.files["chat_template.jinja"](), f"The chat template of {self.store.path}")
        elif isinstance(template, list):
            template = next((item.get("template") for item in template if item.get("name") == "default"), None)
        if not isinstance(template, str):
            raise TensorbitError(f"{self.store.path} has no chat template. Give plain text, or use an instruct model.")
        return re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", _generation_tag_as_if, template)

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Return a function from each next token to its text. A character that spans tokens waits for its last."""
        stream = DecodeStream(list(prompt[-8:]), skip_special_tokens=True)  # context, for the spaces between words
        return lambda token: stream.step(self.tokenizer, token) or ""


def _failed(error: Exception) -> TensorbitError:
    return TensorbitError(f"The model's chat template failed: {first_line(error)}")


def has_template(names: Collection[str], tokenizer_config: dict[str, Any]) -> bool:
    """Return whether a model can chat, from its file names and settings alone."""
    return "chat_template.jinja" in names or bool(tokenizer_config.get("chat_template"))


def _generation_tag_as_if(tag: re.Match[str]) -> str:
    """Replace the tag that marks the assistant's text for training, which jinja lacks, by one with no effect."""
    return tag[0].replace("endgeneration", "endif").replace("generation", "if true")


def shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return the tokens with which all the prompts begin."""
    prefix = []
    for tokens in zip(*prompts, strict=False):
        if len(set(tokens)) > 1:
            break
        prefix.append(tokens[0])
    return prefix
