"""Make llama.cpp give a prompt the tokens that transformers gives it.

llama.cpp has one set of switches for plain texts and for chats. Where the two disagree, chats are served.
"""

import json
import re
from collections.abc import Iterator

from gguf import GGUFWriter, Keys

from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.tool_calls import HERMES

PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)  # in a file's name, it makes added tokens swallow spaces
PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # which llama.cpp then looks up
# llama-server learns how a model writes a call from how its template does. SmolLM3's only describes that, and drops
# `tool_calls`. This goes before such a template, and puts each call into its message's content.
CALLS_AS_TEXT = """{%- set shown = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- set shown.text = message.content or "" -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set shown.text = shown.text ~ '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' -%}
    {%- set shown.text = shown.text ~ call.function.arguments | tojson ~ '}\\n</tool_call>' -%}
  {%- endfor -%}
  {%- set own = {"role": message.role, "content": shown.text} if message.tool_calls else message -%}
  {%- set shown.messages = shown.messages + [own] -%}
{%- endfor -%}
{%- set messages = shown.messages %}
"""


class Prompts:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.chat = vocabulary.encode("a".join(vocabulary.turn), special=False) if vocabulary.turn else []
        plain = vocabulary.encode("a")
        self.text_has_start = plain[:1] != vocabulary.encode("a", special=False)[:1]
        self.start = plain[0] if self.text_has_start else self._token("bos_token", vocabulary.start)
        # A chat template writes the tokenizer's own end token, so that comes first.
        own_end = self._token("eos_token", -1)
        self.ends = sorted(vocabulary.turn_ends, key=lambda token: (token != own_end, -token))

    def _token(self, role: str, default: int) -> int:
        token = self.vocabulary.tokenizer.token_to_id(self.vocabulary.special_tokens.get(role, ""))
        return default if token is None else token

    @property
    def adds_start(self) -> bool:
        """llama.cpp then takes a template's own start token away, so a chat has only one."""
        return self.text_has_start and self.chat[:1] in ([], [self.start])

    @property
    def spaces_only_first(self) -> bool:
        """Whether a space is put before a text but not after a chat's added tokens. llama.cpp does both or neither."""
        added = [token for token in self.chat if token in self.vocabulary.added.values()]
        if not added:
            return False
        after_added = self.vocabulary.encode(self.vocabulary.piece(added[0]) + "a", special=False)
        return after_added[1:] != self.vocabulary.encode("a", special=False)

    def _swallowing(self, side: str) -> set[str]:
        """Those added tokens of a chat that swallow the spaces on their "lstrip" or "rstrip" side."""
        added = self.vocabulary.tokenizer.get_added_tokens_decoder()
        return {added[token].content for token in self.chat if token in added and getattr(added[token], side)}

    @property
    def _is_like_phi3(self) -> bool:
        return bool(self._swallowing("rstrip")) and self.vocabulary.added.keys() >= PHI3_TOKENS

    def file_name(self, model_name: str) -> str:
        """For `general.name`."""
        if not self._is_like_phi3:
            return PHI3_NAME.sub(r"\1 \2", model_name)
        return model_name if PHI3_NAME.search(model_name) else f"{model_name} (Phi-3)"

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_bos_token_id(self.start)
        writer.add_add_bos_token(self.adds_start)
        end_keys = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(end_keys, self.ends, strict=False):
            add(token)
        # A tokenizer that was saved for training appends its end token. llama.cpp would do that to every prompt.
        writer.add_add_eos_token(False)
        templates = self.vocabulary.templates
        if "default" in templates:
            writer.add_chat_template(self._template("default"))
        names = {re.sub(r"[^A-Za-z0-9]", "_", name): name for name in sorted(templates.keys() - {"default"})}
        for key, name in names.items():
            writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=key), self._template(name))
        writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, list(names))

    def _template(self, name: str) -> str:
        """With each special token that llama.cpp would not hand it. It knows only its own start and end tokens."""
        source = self.vocabulary.template_source(name)
        given = {"bos_token": self.start, "eos_token": next(iter(self.ends), self.start)}
        settings = []
        for variable in sorted(set(re.findall(r"\b\w+_token\b", source)) & self.vocabulary.special_tokens.keys()):
            text = self.vocabulary.special_tokens[variable]
            if variable not in given or self.vocabulary.piece(given[variable]) != text:
                settings.append(f"{{% set {variable} = {json.dumps(text, ensure_ascii=False)} %}}\n")
        drops_calls = HERMES.sign in source and "tool_calls" not in source
        return "".join(settings) + (CALLS_AS_TEXT if drops_calls else "") + source

    def notes(self) -> Iterator[str]:
        if self.text_has_start and not self.adds_start:
            yield (
                f"The tokenizer starts a plain text with {self.vocabulary.piece(self.start)}, and its chats have none. "
                "llama.cpp has one switch for both, which is set for chats, so write that token before a plain prompt."
            )
        if self.spaces_only_first:
            yield (
                "The tokenizer puts a space before a plain text, and none after a chat's special tokens. "
                "llama.cpp has one switch for both, which is set for chats, so start a plain prompt with a space."
            )
        unfollowed = self._swallowing("lstrip") | (set() if self._is_like_phi3 else self._swallowing("rstrip"))
        if unfollowed:
            yield f"In transformers, {min(unfollowed)} swallows the spaces beside it. llama.cpp keeps them."
