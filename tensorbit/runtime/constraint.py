"""Keep an answer within a grammar, by llguidance. Grammars are written in its Lark syntax."""

import json
import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tensorbit.errors import SchemaError, TensorbitError, first_line
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.schemas import Schema

GAP = r"/[ \n]{1,2}/?"  # between the parts of an answer. Without a limit, a weak model writes nothing else.
# These replace any options in the schema itself, some of which would let invalid answers through.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Schema) -> str:
    """Return the body of a rule that takes the values of a checked schema."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_OPTIONS})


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

    def compile(self, grammar: str) -> "Constraint":
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some limits show only at the first token
        constraint = Constraint(matcher, set(self._tokenizer.eos_tokens))
        constraint.require_sound()
        return constraint


class Constraint:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: LLMatcher, ends: set[int]) -> None:
        self._matcher = matcher
        self.ends = ends  # the tokens that it allows only after a whole answer

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.ends)

    @property
    def is_complete(self) -> bool:
        """Whether the answer is whole, and nothing can follow it."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def mask(self, logits: np.ndarray) -> None:
        """Rule out, in place, each token that the grammar does not allow next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        self.require_sound()
        np.putmask(logits, allowed == 0, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.require_sound()

    def require_sound(self) -> None:
        if self._matcher.is_error():
            raise SchemaError(f"The schema is not supported: {_cause(self._matcher.get_error()):.300}.")
        if self._matcher.is_stopped() and not self._matcher.is_accepting():
            raise SchemaError("The schema is not supported: no value that this model can write keeps it.")


def _cause(error: str) -> str:
    """Keep the part of llguidance's error that is about the user's schema."""
    before_grammar_listing = re.split(r"\n +\d+ \|", error)[0]
    _, _, cause = before_grammar_listing.rpartition("failed to compile JSON schema: ")
    on_one_line = " ".join(cause.split())
    without_advice, _, _ = on_one_line.partition(". Enable ")  # it would name an option that users cannot set
    return without_advice
