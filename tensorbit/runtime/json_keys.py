"""Follow JSON as it is written, to find a key that its object has already. No grammar can rule that out."""

import json
from contextlib import suppress
from typing import NamedTuple

QUOTE, BACKSLASH, COMMA, OPEN_OBJECT = b'"\\,{'


class KeyWatch(NamedTuple):
    containers: tuple[frozenset[str] | None, ...] = ()  # the keys of each open object, and None for each open array
    expects_key: bool = False
    string: bytes | None = None  # None outside a string. Only a key's bytes are kept.
    is_escaped: bool = False

    def after(self, text: bytes) -> "KeyWatch | None":
        """Return None if the text completes a key that is repeated."""
        watch: KeyWatch | None = self
        for byte in text:
            if watch is not None:
                watch = watch._outside_string(byte) if watch.string is None else watch._in_string(watch.string, byte)
        return watch

    def _outside_string(self, byte: int) -> "KeyWatch":
        if byte == QUOTE:
            return self._replace(string=b"")
        if byte == OPEN_OBJECT:
            return KeyWatch((*self.containers, frozenset()), expects_key=True)
        if byte in b"[":
            return KeyWatch((*self.containers, None))
        if byte in b"]}":
            return KeyWatch(self.containers[:-1])
        if byte == COMMA and self.containers:
            return self._replace(expects_key=self.containers[-1] is not None)
        return self

    def _in_string(self, string: bytes, byte: int) -> "KeyWatch | None":
        if self.is_escaped or byte != QUOTE:
            longer = string + bytes([byte]) if self.expects_key else string
            return self._replace(string=longer, is_escaped=byte == BACKSLASH and not self.is_escaped)
        if not self.expects_key:
            return KeyWatch(self.containers)
        *outer, keys = self.containers
        assert keys is not None
        key = _unescaped(string)
        return None if key in keys else KeyWatch((*outer, keys | {key}))


def _unescaped(key: bytes) -> str:
    """Text that only looks like JSON, as in a thought, may hold anything between its quotes."""
    text = key.decode(errors="replace")
    with suppress(ValueError):
        return json.loads(f'"{text}"')
    return text
