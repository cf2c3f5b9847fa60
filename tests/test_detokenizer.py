"""For any prompt and any tokens, the text, its stops and its offsets are those of transformers."""

import json
import random

import pytest
import tiny
import transformers
from served import scripted_model, serving_here
from tokenizer_families import AWKWARD, SIZE, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tensorbit
from tensorbit.formats.checkpoint import Checkpoint, side_files
from tensorbit.formats.store import Store
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.runtime.detokenizer import Detokenizer

PROMPTS = ["", "The fox", "水と山", "🙂", "end "]


def word_pieces():
    words = ["[UNK]", *"aThefoxnd.,'", *(f"##{letter}" for letter in "aThefoxnd")]
    tokenizer = Tokenizer(models.WordPiece({word: token for token, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(params=["llama2", "mistral", "smollm", "llama3", "word pieces"])
def tokenizers(request, tmp_path):
    """transformers' tokenizer, and ours."""
    theirs = word_pieces() if request.param == "word pieces" else make_tokenizer(request.param, added=["<think>"])
    theirs.save_pretrained(tmp_path)
    return theirs, Vocabulary(Store(tmp_path, "folder", files=side_files(tmp_path)))


def continuation(tokenizer, prompt, tokens):
    """What the tokens add to a prompt, whose own bytes they must not spoil: so a full stop closes it."""
    start = tokenizer.encode(f"{prompt}.") if prompt else tokenizer.encode("")
    before, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (start, start + tokens))
    assert whole.startswith(before)
    return whole[len(before) :]


def test_text_and_stops(tokenizers):
    theirs, vocabulary = tokenizers
    draw = random.Random(0)
    for _ in range(300):
        prompt = draw.choice(PROMPTS)
        tokens = theirs.encode(draw.choice(AWKWARD))[: draw.randrange(60)]
        for _ in range(draw.randrange(4)):  # stray bytes, special tokens, and spare rows of the table
            tokens.insert(draw.randint(0, len(tokens)), draw.randrange(draw.choice([len(theirs), SIZE])))
        whole = continuation(theirs, prompt, tokens)
        start = draw.randint(0, len(whole))
        stops = [stop for stop in (whole[start : start + draw.randrange(4)], "never") if stop]

        detokenizer = Detokenizer(vocabulary, theirs.encode(prompt), stops)
        text = ""
        used = []
        while len(used) < len(tokens) and not detokenizer.stopped:
            used.append(tokens[len(used)])
            text += detokenizer.add(used[-1])
        text += detokenizer.finish()
        wanted = continuation(theirs, prompt, used)
        assert detokenizer.stopped == (stops[0] in wanted)
        assert text == wanted.partition(stops[0])[0]


@pytest.mark.parametrize("family", ["llama2", "qwen"])
def test_offsets_and_whole_characters(family, tmp_path):
    theirs = make_tokenizer(family)
    theirs.save_pretrained(tmp_path)
    vocabulary = Vocabulary(Store(tmp_path, "folder", files=side_files(tmp_path)))
    for text in AWKWARD[2:]:
        encoded = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        detokenizer = Detokenizer(vocabulary)
        steps = [(detokenizer.add(token), detokenizer.offset) for token in encoded.input_ids]
        pieces, offsets = zip(*steps, strict=True)
        assert "".join(pieces) == text
        assert list(offsets) == [start for start, _ in encoded.offset_mapping]


def test_a_stray_byte_harms_no_request(tmp_path):
    chains = [
        [";", "<0xC3>", "<0xA9>", "<0xF0>", "\u2581the", "</s>"],
        ["<0xB1>", "<0xE6>", "<0xB0>", "<0xB4>", "</s>"],
    ]
    with serving_here(scripted_model(tmp_path, "llama2", None, chains)) as client:
        asked = {"model": "m", "prompt": ["x;", "山"], "temperature": 0}
        assert [choice.text for choice in client.completions.create(**asked).choices] == ["\ufffd" * 3 + " the", "水"]
        assert client.completions.create(**asked, max_tokens=2).choices[1].text == "\ufffd\ufffd"

        _, echoed = client.completions.create(**asked, echo=True, logprobs=0).choices
        assert echoed.text == "山水" and echoed.logprobs.tokens[-1] == "</s>"
        assert echoed.logprobs.text_offset == [0, 0, 0, 0, 0, 1, 1, 1, 2]


def test_the_token_that_closes_a_thought_ends_no_answer(tmp_path):
    """As in gpt-oss, it also closes the user's turn and earlier answers."""
    template = (
        "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' and loop.last else '<end>' }}"
        "{% endfor %}{{ '<go>' if add_generation_prompt }}"
    )
    chain = ["<go>", "Thought", "<end>", "Answer", "</s>"]
    source = scripted_model(tmp_path, "smollm", template, [chain], special=["<go>", "<end>"])
    assert tensorbit.load(source).generate("Hi", chat=True, temperature=0) == "ThoughtAnswer"


def test_a_template_that_only_the_processor_has(llama, tmp_path):
    source = tiny.make_model(tmp_path / "source")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    run = tiny.run_jobs(source, tmp_path / "results", "merge", method="magnitude", shards=1)
    assert tensorbit.load(run.model)._runner.vocabulary.turn == Vocabulary(Checkpoint(llama)).turn != None  # noqa: E711
