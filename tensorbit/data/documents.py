"""Stream the documents or the whole text of some files, whatever their format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tensorbit.data import records
from tensorbit.data.decoding import open_text
from tensorbit.data.shapes import Document, needed, understand
from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary

STRUCTURED = *records.JSON, *records.TABLES, *records.COLUMNAR
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")


@dataclass
class Corpus:
    files: Sequence[Path]
    column: str = ""
    columns: dict[str, None] = field(default_factory=dict)  # those that were read, in order

    def __str__(self) -> str:
        return str(self.files[0] if len(self.files) == 1 else self.files[0].parent)

    def _records(self, path: Path) -> Iterator[Document]:
        for item in records.read_records(path, partial(needed, column=self.column)):
            for document in understand(item, self.column, path):
                self.columns |= dict.fromkeys(document.columns)
                yield document

    def documents(self) -> Iterator[Document]:
        """Those of a plain text are its sentences."""
        for path in self.files:
            if records.suffix_of(path.name) in STRUCTURED:
                yield from self._records(path)
                continue
            with open_text(path) as file:
                for line in iter(partial(file.readline, records.PIECE), ""):
                    yield from (Document((x.strip(),)) for x in SENTENCE_END.split(line) if x.strip())

    def text(self, vocabulary: Vocabulary) -> Iterator[str]:
        """In pieces, with a blank line between documents."""
        separator = ""
        for path in self.files:
            if records.suffix_of(path.name) not in STRUCTURED:
                for index, piece in enumerate(_plain(path)):
                    yield piece if index else separator + piece
                    separator = "\n\n"
                continue
            for document in self._records(path):
                if (text := render(document, vocabulary)).strip():
                    yield separator + text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
                    separator = "\n\n"


def render(document: Document, vocabulary: Vocabulary) -> str:
    """A request and its answer are a chat, for a model that has a template."""
    if document.tokens:
        raise TensorbitError("Some records hold token ids, and others text. Give one kind, or set text_column.")
    turns = document.messages
    if len(document.texts) == 2 and vocabulary.turn:
        parts = zip(("system", "user", "assistant"), (document.system, *document.texts), strict=True)
        turns = [{"role": role, "content": text} for role, text in parts if text or role != "system"]
    if turns:
        return vocabulary.chat(turns, reply=False, tools=document.tools)
    return "\n\n".join(filter(None, (document.system, *document.texts)))


def _plain(path: Path) -> Iterator[str]:
    """Line ends at the start and the end of the file are dropped."""
    with open_text(path) as file:
        held = None
        while piece := file.read(records.PIECE):
            piece = piece.lstrip("\n") if held is None else held + piece
            if body := piece.rstrip("\n"):
                yield body
            if piece:
                held = piece[len(body) :][: records.PIECE]
