"""The bytes that each token stands for, which may be part of a character."""

import re

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

# A byte-level vocabulary writes printable bytes as themselves, and the others in order from U+0100.
_SYMBOLS = sorted(ByteLevel.alphabet())
_PRINTABLE = [ord(symbol) for symbol in _SYMBOLS if ord(symbol) < 256]
BYTES = dict(zip(_SYMBOLS, [*_PRINTABLE, *sorted(set(range(256)) - set(_PRINTABLE))], strict=True))


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.added = tokenizer, tokenizer.get_added_tokens_decoder()
        self.byte_level = "ByteLevel" in str(tokenizer.decoder)

    def bytes(self, token: int) -> bytes:
        name = self.tokenizer.id_to_token(token) or ""
        if token in self.added:
            return name.encode()
        if self.byte_level and set(name) <= BYTES.keys():
            return bytes(map(BYTES.__getitem__, name))
        lone = re.fullmatch("<0x([0-9A-F]{2})>", name)
        return bytes.fromhex(lone[1]) if lone else name.replace("\u2581", " ").encode()

    def text(self, *tokens: int) -> str:
        return b"".join(map(self.bytes, tokens)).decode(errors="backslashreplace")
