"""Calibration text, in every form that people save it."""

import gzip
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tiny

from tensorbit import TensorbitError
from tensorbit.data import documents, windows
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
        return "".join(documents.read_text(tmp_path / name, column, lambda turns: vocabulary.chat(turns, False)))

    return run


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(read, name, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 7 if "jsonl" not in name else 99)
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
        ("a.parquet", "text\n", "not valid Parquet"),
        ("a.txt.gz", gzip.compress(b"words " * 99)[:-12], "damaged gzip"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_refused(read, name, data, message):
    with pytest.raises(TensorbitError, match=message):
        read(name, data)


def test_short_documents_are_packed_and_windows_are_spread(vocabulary, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([f"{i:03}" for i in range(101)]))
    rows = windows.text_windows(path, "", vocabulary, 3, 10)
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
    rows = windows.text_windows(path, "", vocabulary, 4, 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [vocabulary.tokenizer.decode(row)[8] for row in rows] == list("abcd") and peak < 20e6


@pytest.mark.parametrize("count", [3, 40, 100, 100_000])
def test_a_large_file_s_windows_are_whole_and_never_overlap(vocabulary, tmp_path, monkeypatch, count):
    monkeypatch.setattr(windows, "WHOLE", 1000)
    (path := tmp_path / "a.txt").write_text(text := "".join(f"{i:05} " for i in range(3500)))  # 41 slots
    first = windows.text_windows(path, "", vocabulary, count, 32)
    held = windows.text_windows(path, "", vocabulary, 16, 32, avoid=count) if count < 1000 else []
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
    rows = np.concatenate([load_array(run.folder("windows", index) / "windows.part") for index in (0, 1)])
    assert len(np.unique(rows, axis=0)) == 10
