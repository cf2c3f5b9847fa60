"""Calibration text, in every form that people save it."""

import gzip
import json
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
import pyzstd
import tiny
import transformers

from tensorbit import TensorbitError
from tensorbit.data import readers, windows
from tensorbit.data.documents import Corpus
from tensorbit.data.folders import list_folder
from tensorbit.formats.arrays import load_array
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.vocabulary import Vocabulary

DOCUMENTS = ['She said "no"; then, a pause.', "Café 北京\nsecond line", "NA", "0012", "tab\there = fine"]
TEXT = "\n\n".join(DOCUMENTS)
TABLE = pd.DataFrame({"id": range(5), "Text": DOCUMENTS})
FORMS = {
    "a.txt": TEXT + "\n",
    "a.jsonl": TABLE.to_json(orient="records", lines=True, force_ascii=False).replace("}\n", "}\n\n"),
    "a.json": TABLE.to_json(orient="records", indent=2),
    "columns.json": TABLE.to_json(),
    "strings.JSON": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": text} for text in DOCUMENTS]}),
    "named.json": json.dumps({"count": 5, "docs": [{"text": text} for text in DOCUMENTS]}),
    "a.csv": TABLE.to_csv() + ",,\n\n",
    "only.csv": pd.DataFrame({"body": DOCUMENTS}).to_csv(index=False),
    "semicolons.csv": TABLE.to_csv(sep=";", index=False),
    "excel.csv": "sep=;\n" + TABLE.to_csv(sep=";", index=False),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in DOCUMENTS),
    "a.tsv": TABLE.to_csv(sep="\t", index=False),
}


@pytest.fixture(scope="module")
def vocabulary(llama):
    return Vocabulary(Checkpoint(llama))


@pytest.fixture
def read(vocabulary, tmp_path):
    def run(name, data, column=""):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return "".join(Corpus([tmp_path / name], column).text(vocabulary))

    return run


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(read, name, monkeypatch):
    monkeypatch.setattr(readers, "PIECE", 7 if "jsonl" not in name else 99)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for ending in ("\n", "\r\n", "\r"):
            data = FORMS[name].replace("\n", ending).encode(encoding)
            assert read(name, data) == TEXT == read(f"{name}.gz", gzip.compress(data))


@pytest.mark.parametrize("words", ["Привет, это проверка. ", "北京是中国的首都。", "a 🙂🙂 smile "])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_any_script_without_a_mark_and_beyond_the_sample(read, words, encoding):
    for text in ("x" * shift + words * 9000 for shift in range(3)):
        assert read("a.txt", text.encode(encoding)) == text


def test_parquet(read):
    assert read("a.parquet", TABLE.to_parquet()) == TEXT == read("a.parquet.gz", gzip.compress(TABLE.to_parquet()))


def test_text_column_and_messages(read):
    assert read("a.csv", "title,body\nx,one\ny,two\n", "Body") == "one\n\ntwo"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert read("a.jsonl", json.dumps({"id": 1, "messages": turns})) == "<user>Hi\n<assistant>Hello"
    assert read("a.parquet", pd.DataFrame({"messages": [turns]}).to_parquet()) == "<user>Hi\n<assistant>Hello"


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.txt", "café au lait".encode("cp1252"), "a.txt is not valid UTF-8"),
        ("a.txt", bytes(range(256)), "binary"),
        ("a.csv", "title,body\nx,y\n", "'title', 'body'. Name one with text_column"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: more cells"),
        ("a.csv", 'id,text\n1,"open\n2,next\n', "quotes"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"id": 1, "text": "a"}\n{"id": 2}\n', "no column 'text', only 'id'"),
        ("a.json", '[{"text": "a"}', "not valid JSON"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', "half a character"),
        ("a.parquet", pd.DataFrame({"text": [b"caf\xe9"]}).to_parquet(), "not valid UTF-8"),
        ("a.jsonl", '{"full_text": "a", "hashtags": [{"text": "ml"}]}', "text_column"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "question": "c", "answer": "d"}', "could be in"),
        ("a.jsonl", '{"messages": [{"role": null, "content": "a"}]}', "no role"),
        ("a.csv", "id,type,body\n1,text,one\n2,image,two\n", "'id', 'type', 'body'"),
        ("a.txt.zst", pyzstd.compress(b"words " * 99)[:-4], "damaged zstd"),
        ("a.parquet", "text\n", "not valid Parquet"),
        ("a.txt.gz", gzip.compress(b"words " * 99)[:-12], "damaged gzip"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_refused(read, name, data, message):
    with pytest.raises(TensorbitError, match=message):
        read(name, data)


TURNS = [{"role": "user", "content": "Hi\n\nyou"}, {"role": "assistant", "content": "Hello"}]
CHATS = {
    "bare": TURNS,
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
    "sharegpt": {
        "id": 1,
        "conversations": [{"from": "human", "value": "Hi\n\nyou"}, {"from": "gpt", "value": "Hello"}],
    },
    "alpaca": {"instruction": "Hi", "input": "you", "output": "Hello"},
    "completion": {"prompt": "Hi\n\nyou", "completion": "Hello"},
    "split chat": {"prompt": TURNS[:1], "completion": TURNS[1:]},
}


@pytest.mark.parametrize("shape", CHATS)
def test_every_shape_of_chat(read, shape):
    wanted, record = "\n\n".join(["<user>Hi\n\nyou\n<assistant>Hello"] * 2), CHATS[shape]
    assert read("a.jsonl.zst", pyzstd.compress(f"{json.dumps(record)}\n".encode() * 2)) == wanted
    assert read("a.json", json.dumps([record] * 2, indent=1)) == wanted
    assert shape == "bare" or read("a.parquet", pd.DataFrame([record] * 2).to_parquet()) == wanted


def test_tools_and_one_start_token(tmp_path):
    source = tiny.make_model(tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, add_bos_token=True)
    tokenizer.chat_template = "<s>{{ tools | tojson }}{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    tokenizer.save_pretrained(source)

    def chat(arguments):
        return [TURNS[0], {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]

    (path := tmp_path / "a.json").write_text(json.dumps({"messages": chat('{"a": 1}'), "tools": [{"name": "f"}]}))
    wanted = tokenizer.apply_chat_template(chat({"a": 1}), tools=[{"name": "f"}])["input_ids"]
    assert windows.text_windows(Corpus([path]), Vocabulary(Checkpoint(source)), 1, len(wanted)).tolist() == [wanted]


def test_a_stray_quote_in_a_tsv_swallows_nothing(read):
    for cells in (['"open', "next", "last"], ['"open', "next", 'shut"'], ['"Hi" she said', "next"]):
        assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)) == "\n\n".join(cells)


def test_folders(vocabulary, tmp_path):
    table = datasets.Dataset.from_pandas(TABLE)
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    for index, document in enumerate(DOCUMENTS):
        (tmp_path / f"plain/{index // 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"plain/{index // 2}/{index}.txt").write_text(document)
    (tmp_path / "plain/.hidden.txt").write_text("no")
    for name in ("saved", "saved/train", "plain"):
        assert "".join(Corpus(list_folder(tmp_path / name)[1]).text(vocabulary)) == TEXT


def test_token_ids_are_used_as_they_are_and_the_run_says_what_it_read(llama, tmp_path, capsys):
    ids = list(range(64, 96))
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"input_ids": {x}}}\n' for x in (ids[:9], ids[9:])))
    run = tiny.run_jobs(llama, tmp_path / "results", "windows", calibration=path)
    assert load_array(run.folder("windows") / "windows.part").tolist() == [ids[:16], ids[16:]]
    assert "columns input_ids, and starts 'abcdefghijklmnop'" in capsys.readouterr().err


def test_short_documents_are_packed_and_windows_are_spread(vocabulary, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([f"{i:03}" for i in range(101)]))
    rows = windows.text_windows(Corpus([path]), vocabulary, 3, 10)
    assert [vocabulary.tokenizer.decode(row).split() for row in rows] == [
        ["000", "001"],
        ["048", "049"],
        ["098", "099"],
    ]


@pytest.mark.parametrize(
    "name, start, end", [("a.txt", "", ""), ("a.jsonl", '{"text": "', '"}\n'), ("a.csv", "text\n", "\n")]
)
def test_a_large_file_is_never_held_whole(vocabulary, tmp_path, name, start, end):
    (path := tmp_path / name).write_text(
        "".join(start + letter * 10_000 + end for letter in "abcd" for _ in range(1000))
    )
    tracemalloc.start()
    rows = windows.text_windows(Corpus([path]), vocabulary, 4, 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [vocabulary.tokenizer.decode(row)[8] for row in rows] == list("abcd") and peak < 20e6


@pytest.mark.parametrize("count", [3, 40, 100, 100_000])
def test_a_large_file_s_windows_are_whole_and_never_overlap(vocabulary, tmp_path, monkeypatch, count):
    monkeypatch.setattr(windows, "MAX_WHOLE_TEXT", 1000)
    (path := tmp_path / "a.txt").write_text(text := "".join(f"{i:05} " for i in range(3500)))  # 41 slots
    first = windows.text_windows(Corpus([path]), vocabulary, count, 32)
    held = windows.text_windows(Corpus([path]), vocabulary, 16, 32, avoid=count) if count < 1000 else []
    starts = sorted(text.index(vocabulary.tokenizer.decode(row)) for row in (*first, *held))
    assert min(np.diff(starts)) >= 32 and (len(starts) == count + 16 or 600 < len(starts) < 657)


def test_too_little_text(llama, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("x" * 40)
    record = tiny.run_jobs(llama, tmp_path / "results", "windows", calibration=path).record("windows", "windows.json")
    assert record["record"]["tokens"] == 32 and "only 2 of the 8" in capsys.readouterr().err
    path.write_text("x" * 15)
    with pytest.raises(TensorbitError, match="less than one window"):
        tiny.run_jobs(llama, tmp_path / "results", calibration=path)


@pytest.mark.parametrize("shared", ["self", "file"])
def test_evaluation_is_held_out(llama, text, tmp_path, shared):
    text.write_text("".join(f"{i:015} " for i in range(12)))
    source = text if shared == "file" else "self"
    run = tiny.run_jobs(llama, tmp_path / "results", "windows", calibration=source, evaluation=source)
    rows = np.concatenate([load_array(run.results / job.folder / "windows.part") for job in run.graph.of("windows")])
    assert len(np.unique(rows, axis=0)) == len(rows) == (14 if shared == "self" else 10)  # four hold questions
