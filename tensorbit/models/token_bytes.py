"""The bytes that each token stands for, which may be part of a character."""

import re

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

# A byte-level vocabulary writes printable bytes as themselves, and the others in order from U+0100.
_SYMBOLS = sorted(ByteLevel.alphabet())
_PRINTABLE = [ord(symbol) for symbol in _SYMBOLS if ord(symbol) < 256]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTES = dict(zip(_SYMBOLS, _PRINTABLE + _UNPRINTABLE, strict=True))


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in str(tokenizer.decoder)

    def __call__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._byte_level and set(piece) <= BYTES.keys():
            return bytes(BYTES[symbol] for symbol in piece)
        # SentencePiece writes a lone byte as <0xAB>, and a space as U+2581.
        if byte_fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte_fallback[1])
        return piece.replace("\u2581", " ").encode()

    def text(self, *tokens: int) -> str:
        """Return the tokens' text, with an escape for each byte that is no whole character."""
        return b"".join(self(token) for token in tokens).decode(errors="backslashreplace")
