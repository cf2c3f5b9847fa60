"""The packed container: round trips, a reader written from docs/format.md, damage, and fuzzing."""

import hashlib
import json
import math
import random
import struct
import tracemalloc
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import twins

import tensorbit
from tensorbit import TensorbitError, kernels
from tensorbit.dtypes import bits, to_numpy
from tensorbit.encodings import Dense, Entry, Integer, Sparse
from tensorbit.formats.container import Container
from tensorbit.formats.opening import open_store
from tensorbit.formats.verify import verify_store
from tensorbit.formats.writer import write_container
from tensorbit.number_formats import FORMATS, INT4
from tensorbit.pattern import Pattern

DATA = tiny.ROOT / "tests/data"


def split(data):
    offset = struct.unpack_from("<Q", data, 16)[0]
    return data[64:offset], json.loads(data[offset:])


def seal(body, index, version=1, length=None):
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    fields = struct.pack("<8sQQQ", b"\x89TBM\r\n\x1a\n", version, 64 + len(body), length or len(text))
    return fields + hashlib.sha256(fields + text).digest() + body + text


def read_by_the_spec(data, name):
    spec = split(data)[1]["tensors"][name]
    n, m, (rows, columns) = spec["n"], spec["m"], spec["shape"][:: -1 if spec["transposed"] else 1]
    values = np.frombuffer(data[spec["values"][0] :][: spec["values"][1]], "<i4" if spec["dtype"] == "fp32" else "<i2")
    words = np.frombuffer(data[spec["positions"][0] :][: spec["positions"][1]], "<u4")
    values, words = values.reshape(-1, columns // m, 16, n), words.reshape(-(-rows // 16), -1, 16)
    out = np.zeros((rows, columns), values.dtype)
    for row, group in np.ndindex(rows, columns // m):
        code = int(words[row // 16, group // (32 // m), row % 16]) >> (group % (32 // m) * m)
        places = [code & 3, code >> 2 & 3] if (n, m) == (2, 4) else [i for i in range(m) if code >> i & 1]
        out[row, [group * m + place for place in places]] = values[row // 16, group, row % 16]
    return out.T if spec["transposed"] else out


@pytest.mark.parametrize("seed", range(24))
def test_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    m, dtype, transposed = rng.choice([4, rng.randint(2, 32)]), rng.choice(list(twins.DTYPES)), seed % 3 == 0
    pattern = Pattern(2 if m == 4 else rng.randint(1, m - 1), m)
    matrix = twins.select(twins.awkward(rng.randint(1, 40), m * rng.randint(1, 12), dtype, seed), *pattern)
    source = to_numpy(matrix.T if transposed else matrix)
    dense = {"steps": np.arange(seed, dtype=np.int64), "scalar": np.array(seed, np.int64)}
    with write_container(tmp_path / "a.tbm", {"note": "é"}) as writer:
        writer.add(
            "w", Sparse.of(Entry(source.shape, dtype, pattern, transposed), kernels.pack(matrix, pattern, dtype))
        )
        for name, array in dense.items():
            writer.add(name, Dense.encode(Entry(array.shape, "int64"), array))
        writer.add_file("config.json", b"{}" * seed)
    verify_store(store := Container(tmp_path / "a.tbm"))
    assert np.array_equal(bits(store.read("w")), source) and np.array_equal(bits(store.rows("w", 1, 19)), source[1:19])
    assert store.encoded("w").mask().sum() == matrix.numel() // m * pattern.n
    assert store.encoded("w").mask()[matrix != 0].all()
    assert np.array_equal(read_by_the_spec(store.path.read_bytes(), "w"), source)
    assert all(np.array_equal(store.read(name), array) for name, array in dense.items())
    assert (store.provenance, store.files["config.json"]()) == ({"note": "é"}, b"{}" * seed)
    assert (
        store.encoded("w").blobs["values"].ctypes.data % 64 == 0
        and not store.encoded("w").blobs["values"].flags.owndata
    )


def read_integers_by_the_spec(data, row):
    spec = split(data)[1]["tensors"]["w"]
    rows, columns = spec["shape"]
    tiles, strips = math.ceil(rows / 16), math.ceil(columns / 64)

    def blob(key, dtype):
        offset, length, _ = spec[key]
        return np.frombuffer(data[offset : offset + length], dtype)

    def bf16(key):
        return (blob(key, "<u2").astype(np.uint32) << 16).view(np.float32)

    steps = 8 if "positions" in spec else 16
    values = blob("values", "u1").reshape(tiles, strips, steps * row.bits // 8, 16, 4)
    scales = bf16("scales").reshape(tiles, strips * 64 // row.group_size, 16)
    factors = bf16("factors")
    widths = {2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 6: [4, 2], 8: [8]}[row.bits]
    out = np.zeros((rows, strips * 64), np.float32)
    for index, strip, step, byte in np.ndindex(rows, strips, steps, 4):
        tile, lane = divmod(index, 16)
        digits = "".join(f"{value:08b}" for value in values[tile, strip, :, lane, byte])
        code = ""
        for width in widths:
            code = digits[step * width : (step + 1) * width] + code
            digits = digits[steps * width :]
        level = int(code, 2) - int(code[0]) * 2**row.bits if row.even else row.levels[int(code, 2)]
        column = 4 * step + byte
        if "positions" in spec:
            four = blob("positions", "u1").reshape(tiles, strips, 2, 16, 4)[tile, strip, step // 4, lane, byte]
            column = column // 2 * 4 + int(four) // 4 ** (step % 4) % 4
        column += 64 * strip
        out[index, column] = level * scales[tile, column // row.group_size, lane] * factors[column]
    return out[:, :columns]


def write_integers(path, encoded):
    with write_container(path, {}) as writer:
        writer.add("w", encoded)
    return path


@pytest.mark.parametrize("pattern", [None, Pattern(2, 4), Pattern(1, 4), Pattern(3, 4)], ids=str)
@pytest.mark.parametrize("name", twins.NUMBER_FORMATS)
def test_integers_are_stored_as_documented(name, pattern, tmp_path, monkeypatch):
    row = twins.NUMBER_FORMATS[name]
    monkeypatch.setitem(FORMATS, name, row)
    if 0 not in row.levels and pattern not in (None, Pattern(2, 4)):
        with pytest.raises(ValueError, match="0 is not a level"):
            twins.integers(16, 64, row, pattern)
        return
    rng = random.Random(f"{name} {pattern}")
    encoded, weights = twins.integers(rng.randint(1, 40), 4 * rng.randint(1, 40), row, pattern)
    store = Container(write_integers(tmp_path / "a.tbm", encoded))
    assert store.entries["w"] == encoded.entry
    assert store.stored_bytes("w") == Integer.stored_bytes(encoded.entry)
    assert np.array_equal(read_integers_by_the_spec(store.path.read_bytes(), row), weights)
    # Earlier releases must refuse what they would misread.
    spec = split(store.path.read_bytes())[1]["tensors"]["w"]
    assert spec["encoding"] == ("integer" if name in ("int4", "int8") else "named-integer")


@pytest.mark.parametrize("name", twins.NUMBER_FORMATS)
def test_integers_take_their_bits_and_scales_and_no_more(name):
    row = twins.NUMBER_FORMATS[name]
    for pattern, bits_each in ((None, row.bits), (Pattern(2, 4), row.bits / 2 + 1)):
        size = Integer.stored_bytes(Entry((32, 192), "bf16", pattern, number_format=row))
        assert 8 * size == 32 * 192 * (bits_each + 16 / row.group_size) + 16 * 192


@pytest.mark.parametrize("name", ["int4", "iq4_nl"])
def test_integers_give_back_their_parts_and_mask(name):
    row = twins.NUMBER_FORMATS[name]
    levels, scales, factors, kept = twins.random_parts(21, 84, row, Pattern(2, 4))
    encoded, _ = twins.integers(21, 84, row, Pattern(2, 4))
    found = encoded.quantized()
    for actual, expected in zip((found.levels, found.scales, found.factors), (levels, scales, factors), strict=True):
        assert np.array_equal(actual, expected.float())
    assert np.array_equal(encoded.mask(), kept)  # also where a kept level is 0


def test_an_unknown_number_format_is_refused_by_name(tmp_path):
    encoded, _ = twins.integers(16, 64, twins.NUMBER_FORMATS["test-even5"], None)
    with pytest.raises(TensorbitError, match=r"'test-even5'\. Upgrade Tensorbit"):
        Container(write_integers(tmp_path / "a.tbm", encoded))


@pytest.mark.parametrize(
    "changes",
    [
        {"bits": 7},
        {"group_size": 16},
        {"bits": 3},
        {"bits": 6},
        {"levels": (1, 0)},
        {"levels": (0, 0)},
        {"levels": (0, 128)},
    ],
    ids=str,
)
def test_a_row_that_no_kernel_takes_is_refused(changes):
    with pytest.raises(ValueError, match="int4"):
        replace(INT4, **changes)


@pytest.mark.parametrize("file", ["packed-v1.tbm", "tb01-v1.tbm"])
def test_released_formats_open_whole(file, cli, tmp_path):
    """These files never change. They hold a random model that `tb-run --mock` made."""
    expected = json.loads((DATA / "expected.json").read_text())
    verify_store(store := open_store(DATA / file))
    assert {name: hashlib.sha256(store.read(name).tobytes()).hexdigest() for name in store.entries} == expected[
        "sha256"
    ]
    assert tensorbit.load(DATA / file).generate("abc", 8, temperature=0) == expected["text"]
    cli("export", DATA / file, "--output", tmp_path / "hf")
    assert tiny.reference(tmp_path / "hf")(torch.tensor([[1, 2, 3]])).logits[0, -1].argmax() == expected["token"]


def test_released_integers_open_whole():
    """This file never changes either. It holds both widths, dense, at 2:4 and at 3:4."""
    verify_store(store := open_store(DATA / "packed-v1-integer.tbm"))
    values = b"".join(store.read(name).tobytes() for name in sorted(store.entries))
    assert hashlib.sha256(values).hexdigest() == "ef3e85c2acf8ae4a0ed07346ea9117fc43520e1e58905f9ccb69f9bb2a16ea12"
    assert tensorbit.load(store.path).generate("abc", 8, temperature=0, ignore_eos=True) == "gggggggg"
    for name, entry in store.entries.items():
        if entry.bits:
            released = store.encoded(name)
            repacked = Integer.of(entry, released.quantized(), released.mask())
            assert all(np.array_equal(repacked.blobs[key], blob) for key, blob in released.blobs.items())


def test_released_superblocks_open_whole_and_are_stored_as_documented():
    """This file never changes either. It holds each format that has superblocks."""
    verify_store(store := open_store(DATA / "packed-superblock.tbm"))
    values = b"".join(store.read(name).tobytes() for name in sorted(store.entries))
    assert hashlib.sha256(values).hexdigest() == "7b6cc578f7ce73fe4cfd4f7cf6541d31b9f9b1848a05a61465b37d7e3fe39c67"
    for name in store.entries:
        row, blobs = FORMATS[name], store.encoded(name).blobs
        factors = (blobs["factors"].astype(np.int32) << 16).view(np.float32)
        for index, column in np.ndindex(2, 512):
            code = sum(
                (int(plane[index, column // 8]) >> column % 8 & 1) << bit for bit, plane in enumerate(blobs["values"])
            )
            scale, *offset = blobs["multiples"][index, column // row.group_size] * blobs["steps"][index, column // 256]
            assert store.read(name)[index, column] == (row.levels[code] * scale - sum(offset)) * factors[column]


def test_every_byte_is_under_a_checksum(tmp_path):
    with write_container(path := tmp_path / "a.tbm", {}) as writer:
        weights = np.ones((1, 4), np.float32)
        writer.add("w", Sparse.of(Entry((1, 4), "fp32", Pattern(2, 4)), kernels.pack(weights, Pattern(2, 4), "fp32")))
        writer.add_file("config.json", b"{}")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(TensorbitError):
                open_store(path).check_bytes()


def with_tensor(**changes):
    def damage(body, index):
        index["tensors"]["model.norm.weight"].update(changes)
        return seal(body, index)

    return damage


DAMAGE = {
    "checksum of model.embed_tokens.weight": lambda body, index: seal(bytes([body[0] ^ 4]) + body[1:], index),
    "cut short": lambda body, index: seal(body, index)[:-9],
    "wrong magic": lambda body, index: b"GGML" + seal(body, index)[4:],
    "version 3": lambda body, index: seal(body, index, version=3),
    "256 MiB": lambda body, index: seal(body, index, length=300 << 20),
    "depth": lambda body, index: seal(body, b'{"a":' * 100_000 + b"1" + b"}" * 100_000),
    "outside": with_tensor(values=[1 << 50, 32, ""]),
    "does not fit its bytes": with_tensor(shape=[1 << 20, 1 << 20]),
    "encoding 'nm-int4'": with_tensor(encoding="nm-int4"),
    "unsafe name": lambda body, index: seal(body, {**index, "files": {"../x": index["files"]["config.json"]}}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_at_once(cause, cli, tmp_path):
    (path := tmp_path / "bad.tbm").write_bytes(DAMAGE[cause](*split((DATA / "packed-v1.tbm").read_bytes())))
    assert cause in cli("tb-run", "--model", path, status=1).err
    assert cause in cli("export", path, "--output", tmp_path / "deep/hf", status=1).err
    tracemalloc.start()
    answer = json.loads(cli("verify", path, "--json", status=1).out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not answer["ok"] and cause in answer["error"] and peak < 10e6
    assert list(tmp_path.iterdir()) == [path]


def test_verify_looks_behind_sound_checksums(tmp_path):
    for cause, values, positions in (("NaN", np.nan, 0b0100), ("pattern", 1.0, 0b0101)):
        packed = kernels.pack(np.ones((16, 4), np.float32), Pattern(2, 4), "fp32")
        packed.values.view(np.float32)[0, 0, 3], packed.positions[0, 0, 3] = values, positions
        with write_container(tmp_path / "a.tbm", {}) as writer:
            writer.add("w", Sparse.of(Entry((16, 4), "fp32", Pattern(2, 4)), packed))
        with pytest.raises(TensorbitError, match=f"w in .*{cause}"):
            verify_store(Container(tmp_path / "a.tbm"))


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutated(value[key], rng)
        return value
    return rng.choice([None, True, -1, 0, 1, 3, 64, 1 << 40, 1 << 70, 0.5, "", "nm", "bf16", "../x", [], [0, 8], {}])


def fuzzed(kind, whole, rng):
    """Random bytes meet the checksums first, so most cases change the index and seal it again."""
    if rng.random() < 0.3:
        at = rng.choice([rng.randrange(50), rng.randrange(len(whole))])
        return whole[:at] + rng.randbytes(rng.randint(0, 4)) + whole[at + rng.choice([1, 4, len(whole)]) :]
    if kind in ("packed", "integer"):
        body, index = split(whole)
        return seal(body, mutated(index, rng))
    if kind == "safetensors":
        end = 8 + int.from_bytes(whole[:8], "little")
        text = json.dumps(mutated(json.loads(whole[8:end]), rng)).encode()
        return len(text).to_bytes(8, "little") + text + whole[end:]
    start = len(whole) - 4 - int.from_bytes(whole[-4:], "little")
    index = {key: value for key, value in json.loads(whole[start:-4]).items() if kind == "tb01" or key != "tensorbit"}
    text = json.dumps(mutated(index, rng)).encode()
    return whole[:start] + text + len(text).to_bytes(4, "little")


@pytest.mark.parametrize("kind", ["packed", "integer", "tb01", "original", "safetensors"])
def test_any_bytes_give_a_model_or_one_clear_error(kind, llama, tmp_path, request):
    sources = {"packed": DATA / "packed-v1.tbm", "integer": DATA / "packed-v1-integer.tbm"}
    source = {**sources, "safetensors": llama / "model.safetensors"}.get(kind, DATA / "tb01-v1.tbm")
    whole, path, valid = source.read_bytes(), tmp_path / source.name, 0
    cases = request.config.getoption("--fuzz")
    for seed in range(cases):
        path.write_bytes(fuzzed(kind, whole, random.Random(seed)))
        with suppress(TensorbitError):
            verify_store(store := open_store(path))
            assert all(store.read(name).shape == entry.shape for name, entry in store.entries.items())
            valid += 1
            tensorbit.load(path, threads=1).generate("a", 2)
    assert 0 < valid < cases


def test_version_2_opens():
    """A goal made this file from a random model. It has every format that came with that version, and never changes."""
    store = open_store(DATA / "packed-v2.tbm")
    verify_store(store)
    expected = json.loads((DATA / "expected-v2.json").read_text())
    assert {entry.number_format.name for entry in store.entries.values() if entry.bits} == set(expected["formats"])
    hashes = {name: hashlib.sha256(store.read(name).tobytes()).hexdigest() for name in store.entries}
    assert hashes == expected["sha256"]
    scores = tensorbit.load(store.path).score("The cat")
    assert scores == pytest.approx(expected["scores"], abs=0.02)  # inputs are rounded


@pytest.mark.parametrize("stream", [b"{}", zlib.compress(b"{}")[:-3], zlib.compress(bytes(2000))])
def test_a_carried_file_must_be_a_whole_stream_within_the_limit(stream, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorbit.formats.writer.deflated", lambda _: stream)
    monkeypatch.setattr("tensorbit.formats.container.MAX_INFLATED", 1000)
    with write_container(tmp_path / "model.tbm", {"recipe": {"goal": {}}}) as writer:
        writer.add_file("config.json", b"{}")
    with pytest.raises(TensorbitError, match=r"config\.json is no zlib stream"):
        Container(tmp_path / "model.tbm").json("config.json")
