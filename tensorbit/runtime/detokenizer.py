"""Turn generated tokens into text, and end it at a stop string."""

from collections.abc import Collection, Sequence

from tensorbit.errors import TensorbitError
from tensorbit.models.token_bytes import BYTE_TOKEN
from tensorbit.models.vocabulary import Vocabulary, shared_prefix

REPLACEMENT = "\ufffd"  # what a tokenizer writes for bytes that are no character, or not yet


class Detokenizer:
    """Gives the text that the tokenizer would give for all the tokens at once, in pieces that are certain.

    It holds back an unfinished character, and whatever may be the start of a stop string.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        stop: str | Sequence[str] | None = None,
        shown: Collection[int] = (),
    ) -> None:
        """The text goes on from `prompt`. Special tokens are left out of it, unless they are `shown`."""
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(item, str) and item for item in stops):
            raise TensorbitError(f"stop is {stop!r}. It must be a string or a list of strings, none of them empty.")
        self._vocabulary = vocabulary
        self._stops = stops
        unwanted = vocabulary.special.difference(shown)
        # A special token that a stop string holds is read as text, and left out only when the text is given out.
        self._in_stops = {piece: token for piece, token in vocabulary.added_in(stops).items() if token in unwanted}
        self._hidden = unwanted.difference(self._in_stops.values())
        # Tokenizers drop the space that opens a text, so new tokens are decoded after some that came before them.
        # A plain word stands in for the prompt, whose last bytes could be joined to the first of the answer.
        has_text = any(token not in self._hidden for token in prompt)
        self._context = vocabulary.encode("a", special=False) if has_text else []
        self._pending: list[int] = []  # the tokens whose text may still change
        self._pending_text = ""
        self._held_back = ""
        self.length = 0  # of the text before the pending tokens
        self.offset = 0  # where in the text the latest token starts
        self.stopped = False

    def add(self, token: int) -> str:
        """Take a token, and return the text that has become certain."""
        piece = self._vocabulary.piece(token)
        if token in self._hidden or not piece:
            self.offset = self.length + len(self._pending_text)
            return ""
        before = self._pending_text
        self._pending.append(token)
        self._pending_text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        whole_characters = self._pending_text.rstrip(REPLACEMENT)
        if before.endswith(REPLACEMENT):  # the token may belong to that character
            before = "".join(shared_prefix([before, whole_characters]))
        self.offset = max(self.offset, self.length + len(before))

        # One stray byte turns a whole run of SentencePiece's byte tokens into replacements, so the run must end first.
        may_change = whole_characters != self._pending_text or BYTE_TOKEN.fullmatch(piece)
        if may_change and self._first_stop(self._held_back + whole_characters) is None:
            return ""
        return self._settle()

    def finish(self) -> str:
        """Return all that was held back, since no token follows."""
        text = self._settle() + self._visible(self._held_back)
        self._held_back = ""
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._vocabulary.tokenizer.decode(tokens, skip_special_tokens=False)

    def _settle(self) -> str:
        text = self._held_back + self._pending_text
        self.length += len(self._pending_text)
        self._context = self._pending or self._context
        self._pending = []
        self._pending_text = ""
        stop = self._first_stop(text)
        if stop is not None:
            self._held_back = ""
            self.stopped = True
            return self._visible(text[:stop])
        certain = certain_length(text, self._stops)
        self._held_back = text[certain:]
        return self._visible(text[:certain])

    def _visible(self, text: str) -> str:
        for piece in self._in_stops:
            text = text.replace(piece, "")
        return text

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)


def certain_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of the text without any end of it that could grow into one of the markers."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
