"""Turn generated tokens into text, and end it at a stop string."""

from collections.abc import Sequence

from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary


class Text:
    """Holds back an unfinished character, and whatever may be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stop: str | Sequence[str] | None = None) -> None:
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(item, str) and item for item in stops):
            raise TensorbitError(f"stop is {stop!r}. It must be a string or a list of strings, none of them empty.")
        self._decode, self._stops, self._held, self.stopped = vocabulary.decoder(prompt), stops, "", False

    def add(self, token: int) -> str:
        """The text that has become certain."""
        text = self._held + self._decode(token)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self._held, self.stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def rest(self) -> str:
        return self._held
