"""A model's tokenizer, chat template and end tokens, without transformers."""

import itertools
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

MARK = "\u241fwords\u241f"
DIRECT: dict[str, Any] = {"enable_thinking": False}  # a reasoning model would spend a short answer on its thoughts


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
        self.named = {
            key: token
            for key, value in self.settings.items()
            if key.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        self._add_listed_tokens()
        self.ends = set(self._ids("eos"))
        self.start = next(iter([*self._ids("bos"), *self._ids("eos")]), 0)

    def _add_listed_tokens(self) -> None:
        """Those that only the tokenizer's settings list, which transformers keeps whole too."""
        present = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        try:
            listed = sorted((self.settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
            added = [AddedToken(**{key: spec[key] for key in spec if key != "__type"}) for _, spec in listed]
        except (AttributeError, TypeError, ValueError) as error:
            raise TensorbitError(
                f"The added_tokens_decoder of {self.store.path} is damaged. Fetch it again."
            ) from error
        known = [text for text in self.named.values() if self.tokenizer.token_to_id(text) is not None]
        for token in (*added, *(AddedToken(text, special=True) for text in known)):
            if token.content not in present:
                self.tokenizer.add_tokens([token])
                present.add(token.content)

    def _ids(self, role: str) -> list[int]:
        found = [self.store.json(name).get(f"{role}_token_id") for name in ("generation_config.json", "config.json")]
        found.append(self.tokenizer.token_to_id(self.named.get(f"{role}_token", "")))
        flat = [token for item in found for token in (item if isinstance(item, list) else [item])]
        return [token for token in flat if type(token) is int and 0 <= token < self.tokenizer.get_vocab_size()]

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=special).ids
        except TypeError as error:  # bytes that the terminal's encoding left undecoded
            raise TensorbitError("The text is not valid Unicode. Give it as UTF-8.") from error

    def chat(self, messages: Sequence[dict[str, Any]], reply: bool = True, tools: Any = None, **options: Any) -> str:
        """The conversation as the model's template writes it."""
        template = self._compiled
        try:
            return template.render(messages=messages, add_generation_prompt=reply, tools=tools, **self.named, **options)
        except Exception as error:
            raise _failed(error) from error

    @cached_property
    def turn(self) -> tuple[str, str] | None:
        """What comes before a user's words, and between them and the answer. None for a model that cannot chat."""
        try:
            before, after = self.chat([{"role": "user", "content": MARK}], **DIRECT).split(MARK)
        except (TensorbitError, ValueError):
            return None
        return before, after

    @cached_property
    def turn_ends(self) -> set[int]:
        """The end tokens, and those with which the template closes a turn, which some configs forget."""
        added, found = self.tokenizer.get_added_tokens_decoder(), set(self.ends)
        with suppress(TensorbitError):
            whole = self.chat([{"role": role, "content": MARK} for role in ("user", "assistant")], reply=False)
            for after in whole.split(MARK)[1:]:
                found |= {token for token in self.encode(after.strip(), special=False)[:1] if token in added}
        return found

    @cached_property
    def _compiled(self) -> "Template":
        """Templates run in a sandbox."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        source = self._template()
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            return environment.from_string(source)
        except Exception as error:
            raise _failed(error) from error

    def _template(self) -> str:
        template = self.settings.get("chat_template")
        if "chat_template.jinja" in self.store.files:
            template = as_text(self.store.files["chat_template.jinja"](), f"The chat template of {self.store.path}")
        elif isinstance(template, list):
            template = next((item.get("template") for item in template if item.get("name") == "default"), None)
        if not isinstance(template, str):
            raise TensorbitError(f"{self.store.path} has no chat template. Give plain text, or use an instruct model.")
        return re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", lambda tag: _as_if(tag[0]), template)

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Each token's text, as it becomes certain. A character whose bytes span tokens waits for its last one."""
        stream = DecodeStream(list(prompt[-8:]), skip_special_tokens=True)  # context, for the spaces between words
        return lambda token: stream.step(self.tokenizer, token) or ""


def _failed(error: Exception) -> TensorbitError:
    return TensorbitError(f"The model's chat template failed: {first_line(error)}")


def has_template(names: Collection[str], tokenizer_config: dict[str, Any]) -> bool:
    """From a model's file names and settings, before its tokenizer is at hand."""
    return "chat_template.jinja" in names or bool(tokenizer_config.get("chat_template"))


def _as_if(tag: str) -> str:
    """Templates mark the assistant's text for training with a tag that has no effect on the text."""
    return tag.replace("endgeneration", "endif").replace("generation", "if true")


def shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    return [column[0] for column in columns]
