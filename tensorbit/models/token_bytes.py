"""The bytes that each token stands for, which may be part of a character."""

import re

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

# A byte-level vocabulary writes printable bytes as themselves, and the others in order from U+0100.
_SYMBOLS = sorted(ByteLevel.alphabet())
_PRINTABLE = [ord(symbol) for symbol in _SYMBOLS if ord(symbol) < 256]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTES = dict(zip(_SYMBOLS, _PRINTABLE + _UNPRINTABLE, strict=True))
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # as SentencePiece writes a lone byte


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in str(tokenizer.decoder)
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def _spell(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._byte_level and set(piece) <= BYTES.keys():
            return bytes(BYTES[symbol] for symbol in piece)
        if byte_fallback := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte_fallback[1])
        return piece.replace("\u2581", " ").encode()  # SentencePiece's space

    def text(self, token: int) -> str:
        """Return a token's text, with an escape for each byte that is no whole character."""
        return self(token).decode(errors="backslashreplace")
