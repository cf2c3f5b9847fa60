"""The probes: their files, the answers that a model gives, and how those are marked."""

import json
import re

import pandas as pd
import pytest
import tiny
import torch
import transformers

from tensorbit import TensorbitError
from tensorbit.data.probes import Probe, is_shipped, load_probes, words
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.tally import is_right, loops
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models import residency
from tensorbit.models.network import Network

PROBES = [Probe('"Où" is it, then; say?', ["Paris", "0012"]), Probe("Write a poem.", []), Probe("2 + 2?", ["4"])]
TABLE = pd.DataFrame({"Prompt": [p.prompt for p in PROBES], "answers": ["|".join(p.answers) for p in PROBES]})
FORMS = [
    TABLE.to_csv(),
    TABLE.to_csv(sep=";", index=False) + ";\n\n",
    TABLE.to_csv(sep="\t", index=False),
    "question\tanswer\n" + "".join(f"{p.prompt}\t{' | '.join(p.answers)}".strip() + "\n" for p in PROBES),
    "sep=;\n" + TABLE.to_csv(sep=";", index=False),
    "Question, answer and more\n\n" + TABLE.to_csv(index=False),
    "Our probes\n" + TABLE.to_csv(sep="\t", index=False),
    TABLE.assign(answers=[p.answers for p in PROBES]).to_csv(),
    TABLE.assign(answers=[json.dumps(p.answers) for p in PROBES]).to_csv(sep="\t"),
    TABLE.to_json(orient="records", indent=1),
    "\n".join(json.dumps(p._asdict(), ensure_ascii=False) for p in PROBES).replace('["4"]', "4"),
]


def test_the_shipped_probes():
    probes, tuning = load_probes("shipped"), load_probes(str(tiny.ROOT / "benchmarks/tuning.tsv"))
    assert sum(bool(probe.answers) for probe in probes) == 200 and len({words(p.prompt) for p in probes}) == 240
    assert [probe for probe in probes if is_right(probe.prompt, probe.answers)] == []  # an echo earns nothing
    assert is_shipped("what is the capital of  italy") and not any(is_shipped(probe.prompt) for probe in tuning)


@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
def test_every_form_gives_the_same_probes(tmp_path, form):
    for encoding, ending in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        (tmp_path / "probes").write_bytes(form.replace("\n", ending).encode(encoding))
        assert load_probes(str(tmp_path / "probes")) == PROBES


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds 0 probes"),
        ("Who?\tMe\nWhy?\tSo\n", "needs the header"),
        ("prompt,expected\nWho?,Me\n", "'expected' but no `answers`"),
        ("prompt,answers\nWho, then?,Me\n", "probe 1 has more cells"),
        ('{"prompt": "a"}\n{"prompt"', "not valid JSON"),
        ('["Who?"]', "no record"),
        ("prompt\n" + "a\n" * 10_001, "from 1 to 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_refused(tmp_path, text, message):
    (tmp_path / "probes").write_text(text)
    with pytest.raises(TensorbitError, match=re.escape(message)):
        load_probes(str(tmp_path / "probes"))


def test_a_column_that_is_not_used_is_named(tmp_path, capsys):
    (tmp_path / "probes").write_text("id,prompt,answers,Notes\n1,Who?,Me,Be brief.\n")
    for _ in range(2):
        assert load_probes(str(tmp_path / "probes")) == [Probe("Who?", ["Me"])]
    assert capsys.readouterr().err.count("has 'notes', which no probe uses") == 1


@pytest.mark.parametrize(
    "text, answer, right",
    [
        ("It is 5.", "-5", False),
        ("It is -5.", "5", False),
        ("x = \u22125", "-5", True),
        ("pages 3-5", "5", True),
        ("- 5", "5", True),
        ("C", "C++", False),
        ("In C++.", "C", False),
        ("In C#", "C++", False),
        ("In c++, then", "C++", True),
        ("a+b", "b", True),
        ("1,000", "1000", True),
        ("1000000", "1,000,000", True),
        ("1,5", "15", False),
        ("5.0", "5", True),
        (".5", "5", False),
        ("答案是5。", "5", True),
        ("答案是-5。", "5", False),
        ("서울입니다", "서울", True),
        ("Hà Nội", "hà nội", True),
    ],
)
def test_numbers_and_symbols_are_marked_by_their_meaning(text, answer, right):
    assert is_right(text, [answer]) == right


def test_loops_need_no_spaces():
    for text in ("我不知道" * 25, "好的。" + "这是一个很好的问题，让我想一想。" * 4, "!" * 150, "Sure" + "ha" * 60):  # noqa: RUF001
        assert loops(text)
    for text in ("北京是中国的首都。它有很长的历史和许多名胜古迹。", "Wow!!!!!!", "Title\n" + "=" * 20):
        assert not loops(text)


def test_marking():
    for text, answer in (("It is **new  york**.", "New York"), ("H₂O", "H2O"), ("= 4.", "4"), ("是北京。", "北京")):
        assert is_right(text, ["never", answer])
    for text, answer in (("Romeo", "Rome"), ("42", "4"), ("3.14", "3"), ("1,000", "1"), ("", "?")):
        assert not is_right(text, [answer])
    assert loops("it is a cat and " * 3) and not loops("it is a cat and it is a dog and so on") and not loops("")


@pytest.mark.parametrize("family, chat", [("llama", True), ("llama", False), ("mistral", True), ("gpt2", True)])
@torch.no_grad()
def test_answers_equal_plain_transformers(tmp_path, monkeypatch, family, chat):
    source = tiny.make_model(tmp_path / "source", family, chat=chat, eos_token_id=list(range(250, 258)))
    monkeypatch.setattr(residency, "MOST_ROWS", 8)
    probes = load_probes("shipped")[5::20]
    found = ask(Network(Checkpoint(source)), probes, "test").answers
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), tiny.reference(source)
    for probe, answer in zip(probes, found, strict=True):
        prompt = f"<user>{probe.prompt}\n<assistant>" if chat else f"Question: {probe.prompt}\nAnswer:"
        ids = tokenizer(prompt, return_tensors="pt")
        new = model.generate(**ids, do_sample=False, max_new_tokens=20 if probe.answers else 150)[0, len(ids[0]) :]
        ended = new[-1] >= 250
        assert (answer.text, answer.ended) == (tokenizer.decode(new[new < 250]).strip(), ended)
    if (family, chat) == ("llama", True):  # at least one case must cover both ways in which an answer stops
        assert {answer.ended for answer in found} == {True, False}


@pytest.mark.parametrize("chat", [True, False])
@torch.no_grad()
def test_a_system_prompt_and_several_turns(tmp_path, chat):
    source = tiny.make_model(
        tmp_path / "source", chat=chat, eos_token_id=list(range(230, 258)), max_position_embeddings=999
    )
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    records = [
        {"system": "Be brief.", "messages": turns, "prompt": "Who?", "answers": ["x"]},
        {"turns": ["Hi", "Who?"], "answers": ["x"]},  # the model answers the first itself
    ]
    (tmp_path / "probes.jsonl").write_text("\n".join(map(json.dumps, records)))
    probes = load_probes(str(tmp_path / "probes.jsonl"))
    pd.DataFrame([records[0] | {"messages": json.dumps(turns), "answers": "x"}]).to_csv(tmp_path / "probes.csv")
    assert load_probes(str(tmp_path / "probes.csv")) == probes[:1]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), tiny.reference(source)

    def reply(text, tokens):
        ids = tokenizer(text, return_tensors="pt")
        new = model.generate(**ids, do_sample=False, max_new_tokens=tokens)[0, ids["input_ids"].shape[1] :]
        return tokenizer.decode(new[new < 230]).strip()

    if chat:
        scripted = "<system>Be brief.\n<user>Hi\n<assistant>Yes?\n<user>Who?\n<assistant>"
        opening = "<user>Hi\n<assistant>"
        free = f"{opening}{reply(opening, 150)}\n<user>Who?\n<assistant>"
    else:
        scripted = "Be brief.\n\nQuestion: Hi\nAnswer: Yes?\n\nQuestion: Who?\nAnswer:"
        opening = "Question: Hi\nAnswer:"
        free = f"{opening} {reply(opening, 150)}\n\nQuestion: Who?\nAnswer:"
    found = ask(Network(Checkpoint(source)), probes, "test").answers
    assert [answer.text for answer in found] == [reply(scripted, 20), reply(free, 20)]
    assert found[0].prompt == "system: Be brief.\nuser: Hi\nassistant: Yes?\nuser: Who?"


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], "does not end with the user's"),
        ([{"role": "tool", "content": "a"}], "whose `role` is not"),
        (["a", {"role": "system", "content": "b"}, "c"], "system prompt after its first"),
        ({"role": "user"}, "are no list"),
    ],
)
def test_turns_that_make_no_probe_are_refused(tmp_path, messages, cause):
    (tmp_path / "probes.json").write_text(json.dumps([{"messages": messages}]))
    with pytest.raises(TensorbitError, match=cause):
        load_probes(str(tmp_path / "probes.json"))


def test_a_model_beyond_memory_skips_them_and_says_so(llama, results, monkeypatch, capsys):
    monkeypatch.setattr(residency, "fits", lambda _: False)
    tiny.run_jobs(llama, results, probes="shipped")
    assert re.search(r"probes +skipped: the model's .* do not fit in memory", capsys.readouterr().out)
    with pytest.raises(TensorbitError, match=r"min_kept is 0\.5, and could not be measured"):
        tiny.run_jobs(llama, results, probes="shipped", min_kept=0.5)
