"""Keep an answer within a grammar, by llguidance. Grammars are written in its Lark syntax."""

import json
import re
from collections.abc import Callable, Iterator
from copy import copy, deepcopy

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tensorbit.errors import SchemaError, TensorbitError, first_line
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.json_keys import KeyWatch
from tensorbit.schemas import Schema, subschemas

GAP = r"/[ \n]{1,2}/?"  # between the parts of an answer. Without a limit, a weak model writes nothing else.
# These replace any options in the schema itself, some of which would let invalid answers through.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # with the side that each limits
LARGEST_EXACT = 2**53
BEYOND_EXACT = f"beyond {LARGEST_EXACT:,} in size. Ask for such a number as a string."


def json_rule(schema: Schema) -> str:
    """Return the body of a rule that takes the values of a checked schema."""
    return "%json " + json.dumps(_within_doubles(schema) | {"x-guidance": JSON_OPTIONS})


def _within_doubles(schema: Schema) -> Schema:
    """llguidance holds numbers as doubles. So wider bounds are narrowed, and a value that it would change refused."""
    schema = deepcopy(schema)
    for part in subschemas(schema):
        for keyword, side in BOUNDS.items():
            bound = part.get(keyword)
            if isinstance(bound, int | float) and abs(bound) > LARGEST_EXACT:
                if side * bound < 0:
                    raise SchemaError(f"The schema is not supported: its {keyword} is {BEYOND_EXACT}")
                part[keyword] = side * LARGEST_EXACT
        if any(abs(number) > LARGEST_EXACT for number in _integers([part.get("const"), part.get("enum")])):
            raise SchemaError(f"The schema is not supported: an enum or a const has an integer {BEYOND_EXACT}")
    return schema


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers(item)


def json_grammar(schema: Schema) -> str:
    return f"start: {GAP} value\nvalue: {json_rule(schema)}"


class GrammarCompiler:
    """Compiles grammars for one model. Making it takes about a second, so it is kept."""

    def __init__(self, vocabulary: Vocabulary, logits: int) -> None:
        self._vocabulary = vocabulary
        tokens = max(logits, vocabulary.tokenizer.get_vocab_size())
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer.to_str(), tokens, sorted(vocabulary.turn_ends) or None)
        except ValueError as error:
            raise TensorbitError(f"This model's tokenizer cannot be held to a schema: {first_line(error)}") from error

    def literal(self, text: str) -> str:
        """Return the terms that spell a text. No string in a grammar matches a special token, so those go by id."""
        special = {
            piece: token
            for piece, token in self._vocabulary.added_in([text]).items()
            if self._tokenizer.is_special_token(token)
        }
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(f"<[{special[part]}]>" if part in special else json.dumps(part) for part in parts if part)

    def compile(self, grammar: str, thought_end: str = "") -> "Constraint":
        """If the grammar allows a thought before its JSON, `thought_end` is the tag that closes it."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some limits show only at the first token
        constraint = Constraint(matcher, self._tokenizer, thought_end.encode())
        constraint.require_sound()
        return constraint


class Constraint:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, thought_end: bytes) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self.ends = set(tokenizer.eos_tokens)  # the tokens that it allows only after a whole answer
        self._keys = KeyWatch()
        self._thought_end = thought_end  # until it has come
        self._thought = b""  # its last bytes

    def copy(self) -> "Constraint":
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def is_complete(self) -> bool:
        """Whether the answer is whole, and nothing can follow it."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def choose(self, logits: np.ndarray, draw: Callable[[np.ndarray], int]) -> int:
        """Draw a token that the grammar allows next, and that repeats no key. This changes the logits."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        self.require_sound()
        np.putmask(logits, allowed == 0, -np.inf)
        token = draw(logits)
        while self._keys.after(self._tokenizer.decode_bytes([token])) is None:
            logits[token] = -np.inf
            if logits.max() == -np.inf:
                raise SchemaError("The schema is not supported: it leaves the model only a key that it has written.")
            token = draw(logits)
        return token

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.require_sound()
        text = self._tokenizer.decode_bytes([token])
        if self._thought_end:
            self._thought = self._thought[-len(self._thought_end) :] + text
            if self._thought_end in self._thought:  # whatever quotes and brackets it left open count no more
                text = self._thought.partition(self._thought_end)[2]
                self._keys = KeyWatch()
                self._thought_end = b""
        self._keys = self._keys.after(text) or KeyWatch()

    def require_sound(self) -> None:
        if self._matcher.is_error():
            raise SchemaError(f"The schema is not supported: {_cause(self._matcher.get_error()):.300}.")
        if self._matcher.is_stopped() and not self._matcher.is_accepting():
            raise SchemaError("The schema is not supported: no value that this model can write keeps it.")


def _cause(error: str) -> str:
    """Keep the part of llguidance's error that is about the user's schema."""
    if "panic" in error.partition("\n")[0]:
        return "it has too many properties"
    before_grammar_listing = re.split(r"\n +\d+ \|", error)[0]
    _, _, cause = before_grammar_listing.rpartition("failed to compile JSON schema: ")
    on_one_line = " ".join(cause.split())
    without_advice, _, _ = on_one_line.partition(". Enable ")  # it would name an option that users cannot set
    return without_advice
