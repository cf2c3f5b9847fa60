"""Stream the documents or the whole text of some files, whatever their format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tensorbit.data import readers
from tensorbit.data.decoding import open_text
from tensorbit.data.shapes import Document, needed_columns, read_documents
from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary

STRUCTURED = *readers.JSON, *readers.TABLES, *readers.COLUMNAR
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")


@dataclass
class Corpus:
    """Text files, which are read anew on each pass and never held whole."""

    files: Sequence[Path]
    column: str = ""  # the user's text_column
    columns_read: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return str(self.files[0] if len(self.files) == 1 else self.files[0].parent)

    def documents(self) -> Iterator[Document]:
        """Yield the records of structured files, and the sentences of plain ones."""
        for path in self.files:
            if _is_structured(path):
                yield from self._records(path)
            else:
                yield from _sentences(path)

    def text(self, vocabulary: Vocabulary) -> Iterator[str]:
        """Yield the whole text in pieces, with a blank line between documents."""
        separator = ""
        for path in self.files:
            if _is_structured(path):
                for document in self._records(path):
                    text = _render(document, vocabulary)
                    if text.strip():
                        yield separator + text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")
                        separator = "\n\n"
            else:
                pieces = _plain_pieces(path)
                if first_piece := next(pieces, ""):
                    yield separator + first_piece
                    yield from pieces
                    separator = "\n\n"

    def _records(self, path: Path) -> Iterator[Document]:
        for record in readers.read_records(path, partial(needed_columns, column=self.column)):
            for document in read_documents(record, self.column, path):
                for name in document.columns:
                    if name not in self.columns_read:
                        self.columns_read.append(name)
                yield document


def _is_structured(path: Path) -> bool:
    return readers.suffix_of(path.name) in STRUCTURED


def _render(document: Document, vocabulary: Vocabulary) -> str:
    """Write a document as text. For a model that has a template, a request and its answer become a chat."""
    if document.tokens:
        raise TensorbitError("Some records hold token ids, and others text. Give one kind, or set text_column.")
    messages = document.messages
    if len(document.texts) == 2 and vocabulary.turn:
        request, answer = document.texts
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
        if document.system:
            messages.insert(0, {"role": "system", "content": document.system})
    if messages:
        return vocabulary.chat(messages, reply=False, tools=document.tools)
    return "\n\n".join(text for text in (document.system, *document.texts) if text)


def _sentences(path: Path) -> Iterator[Document]:
    with open_text(path) as file:
        while line := file.readline(readers.PIECE):
            for sentence in SENTENCE_END.split(line):
                if sentence.strip():
                    yield Document((sentence.strip(),))


def _plain_pieces(path: Path) -> Iterator[str]:
    """Yield a plain file in pieces, without the line ends at its start and its end."""
    with open_text(path) as file:
        at_start = True
        line_ends = ""  # held back until more text follows them
        while piece := file.read(readers.PIECE):
            piece = piece.lstrip("\n") if at_start else line_ends + piece
            body = piece.rstrip("\n")
            if body:
                yield body
                at_start = False
            line_ends = piece[len(body) : len(body) + readers.PIECE]
