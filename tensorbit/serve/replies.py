"""Answers in OpenAI's shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from tensorbit.models.spelling import Spelling
from tensorbit.runtime.generation import Chance, Generation, Piece
from tensorbit.serve.requests import Chat, Completion

Json = dict[str, Any]
LEAST = -9999.0  # stands for minus infinity, which JSON lacks


class Reply:
    def __init__(self, asked: Chat | Completion, generations: Sequence[Generation], name: str, spelling: Spelling):
        self.asked, self.generations, self.spelling, self.chat = asked, generations, spelling, isinstance(asked, Chat)
        kind = f"chat.completion{'.chunk' * asked.stream}" if self.chat else "text_completion"
        self.head: Json = {"id": f"{'chat' * self.chat}cmpl-{uuid.uuid4().hex}", "object": kind, "model": name}
        self.head |= {"created": int(time.time()), **({"usage": None} if asked.stream_options.include_usage else {})}
        self.offsets: dict[int, int] = {}  # in the text of each choice that has begun

    def choice(self, index: int, pieces: list[Piece], last: bool) -> Json:
        """What these pieces add to one choice."""
        generation, first = self.generations[index], index not in self.offsets
        text, chances = "".join(piece.text for piece in pieces), [piece.chance for piece in pieces if piece.chance]
        reason = "stop" if generation.statistics.stopped in ("end", "stop") else "length"
        found: Json = {"index": index, "logprobs": None, "finish_reason": reason if last else None}
        self.offsets.setdefault(index, 0)
        if isinstance(self.asked, Chat):
            if generation.top is not None:
                found["logprobs"] = {"content": list(map(self._chat_chance, chances)), "refusal": None}
            message = {"role": "assistant", "refusal": None} if first else {}
            return found | {"delta" if self.asked.stream else "message": {**message, "content": text}}
        echoed = first and self.asked.echo
        if first and not echoed and generation.top is not None:
            self.offsets[index] = len(self._prompt(index))
        if generation.top is not None:
            before = [Chance(generation.prompt[0], 0.0, []), *generation.scores] if echoed else []
            found["logprobs"] = self._columns(index, [*before, *chances], echoed)
        return found | {"text": self._prompt(index) + text if echoed else text}

    def _prompt(self, index: int) -> str:
        assert isinstance(self.asked, Completion)
        given = self.asked.prompts[index // self.asked.n]
        return given if isinstance(given, str) else self.spelling.text(*self.generations[index].prompt)

    def _described(self, token: int, logprob: float) -> Json:
        return {
            "token": self.spelling.text(token),
            "logprob": max(logprob, LEAST),
            "bytes": list(self.spelling.bytes(token)),
        }

    def _chat_chance(self, chance: Chance) -> Json:
        return self._described(*chance[:2]) | {"top_logprobs": [self._described(*other) for other in chance.top]}

    def _columns(self, index: int, chances: list[Chance], echoed: bool) -> Json:
        """Nothing predicts an echoed prompt's first token."""
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for place, (token, logprob, top) in enumerate(chances):
            likeliest: Json = {}
            for other, value in (*top, (token, logprob)):
                likeliest.setdefault(self.spelling.text(other), max(value, LEAST))
            known = (None, None) if echoed and not place else (max(logprob, LEAST), likeliest)
            for column, cell in zip(
                found.values(), (self.spelling.text(token), *known, self.offsets[index]), strict=True
            ):
                column.append(cell)
            self.offsets[index] += len(self.spelling.text(token))
        return found

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        statistics = [generation.statistics for generation in self.generations]
        read, written = sum(x.prompt_tokens for x in statistics[:: self.asked.n]), sum(x.tokens for x in statistics)
        cached = {"cached_tokens": sum(x.cached_tokens for x in statistics[:: self.asked.n])}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": cached}
