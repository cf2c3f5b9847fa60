"""Describe a tokenizer.json to llama.cpp, which has its own code for each kind of tokenizer."""

import json
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from tensorbit.export.gguf.architecture import CONVERT_FIRST, refusal
from tensorbit.export.gguf.prompts import Prompts
from tensorbit.models.token_bytes import BYTE_TOKEN
from tensorbit.models.vocabulary import Vocabulary

Step = dict[str, Any]  # of a normalizer or a pre-tokenizer, as tokenizer.json has it
SPACE = "\u2581"  # as SentencePiece writes one

# The patterns by which the model families cut a text into words.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _SPACES])
QWEN2 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", _SPACES])
TEKKEN = "|".join([f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SIGNS + r"[\r\n/]*", _SPACES])
_CASED = [f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?", f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"]
GPT_4O = "|".join([*_CASED, r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _SPACES])
GPT2 = "ByteLevel's own pattern"
DIGITS = "each digit apart"

# llama.cpp's name for each splitter: its cuts, and whether a word of the vocabulary skips the merges.
SPLITTERS = {
    ((GPT2,), False): "gpt-2",
    ((DIGITS, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
    ((GPT_4O,), False): "gpt-4o",
}


def describe_tokenizer(writer: GGUFWriter, vocabulary: Vocabulary, rows: int) -> None:
    """`rows` is the size of the model's table, which may have some to spare."""
    store = vocabulary.store
    prompts = Prompts(vocabulary)
    description = json.loads(vocabulary.tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise refusal(
            store, f"its tokenizer is a kind of {model['type']} that llama.cpp's BPE cannot follow", CONVERT_FIRST
        )
    if max(vocabulary.tokenizer.get_vocab().values()) >= rows:
        raise refusal(store, f"its tokenizer has more tokens than the {rows} of its embedding")
    steps = [*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])]
    tokens = [vocabulary.piece(token) or f"[PAD{token}]" for token in range(rows)]
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(_prepends_space(vocabulary, steps) and not prompts.spaces_only_first)
        writer.add_token_scores(_scores(tokens, model["merges"]))
    else:
        if not model["merges"]:
            raise refusal(store, "its tokenizer has no merges")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(vocabulary, steps, bool(model.get("ignore_merges"))))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    if any(step["type"] == "NFC" for step in steps):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    writer.add_token_list(tokens)
    writer.add_token_types(_token_types(vocabulary, model, rows))
    unknown = vocabulary.tokenizer.token_to_id(model.get("unk_token") or "")
    if unknown is not None:
        writer.add_unk_token_id(unknown)
    prompts.describe(writer)


def _steps(step: Step | None) -> Iterator[Step]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _splitter(vocabulary: Vocabulary, steps: list[Step], ignore_merges: bool) -> str:
    cuts = []
    for step in steps:
        match step:
            case {"type": "NFC"} | {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                cuts.append(GPT2)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
                cuts.append(pattern)  # it keeps only the matches, and these patterns match all
            case {"type": "Digits", "individual_digits": True}:
                cuts.append(DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                cuts.append(pattern)
            case _:
                cuts.append(step["type"])
    splitter = SPLITTERS.get((tuple(cuts), ignore_merges))
    if splitter is None or not any(step["type"] == "ByteLevel" for step in steps):
        kinds = ", ".join(step["type"] for step in steps) or "no pre-tokenizer"
        known = ", ".join(SPLITTERS.values())
        raise refusal(
            vocabulary.store, f"its tokenizer ({kinds}) splits text unlike any of llama.cpp's {known}", CONVERT_FIRST
        )
    return splitter


def _prepends_space(vocabulary: Vocabulary, steps: list[Step]) -> bool:
    prepends = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": text} if text == SPACE:
                prepends = True
            case {"type": "Metaspace", "replacement": text, "split": False} if text == SPACE:
                prepends |= step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": text} if text == SPACE:
                pass
            case {"type": "Split", "pattern": {"String": " "}}:
                pass  # Gemma's, which comes when no space is left
            case _:
                raise refusal(
                    vocabulary.store, f"its tokenizer has a {step['type']} step, unlike llama.cpp's", CONVERT_FIRST
                )
    return prepends


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp joins the neighbours that make the best-scored token, and transformers those of the first merge."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _token_types(vocabulary: Vocabulary, model: Step, rows: int) -> list[TokenType]:
    added = vocabulary.tokenizer.get_added_tokens_decoder()

    def token_type(token: int) -> TokenType:
        text = vocabulary.tokenizer.id_to_token(token)
        if text is None:
            return TokenType.UNUSED
        if token in added:
            return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
        if model.get("byte_fallback") and BYTE_TOKEN.fullmatch(text):
            return TokenType.BYTE
        return TokenType.UNKNOWN if text == model.get("unk_token") else TokenType.NORMAL

    return [token_type(token) for token in range(rows)]
