"""Turn generated tokens into text, and end it at a stop string."""

from collections.abc import Sequence

from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary


class Detokenizer:
    """A detokenizer that holds back an unfinished character, and whatever may be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stop: str | Sequence[str] | None = None) -> None:
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(item, str) and item for item in stops):
            raise TensorbitError(f"stop is {stop!r}. It must be a string or a list of strings, none of them empty.")
        self._decode = vocabulary.decoder(prompt)
        self._stops = stops
        self.held_back = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Take a token, and return the text that has become certain."""
        text = self.held_back + self._decode(token)
        matches = [text.index(stop) for stop in self._stops if stop in text]
        if matches:
            self.held_back = ""
            self.stopped = True
            return text[: min(matches)]
        certain = self._certain_length(text)
        self.held_back = text[certain:]
        return text[:certain]

    def _certain_length(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
