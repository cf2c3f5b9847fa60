"""GGUF files that llama.cpp made, read back and held against llama.cpp and the gguf package's own reader."""

import json
import random
import shutil
import struct

import gguf
import numpy as np
import pytest
import tiny
import torch
from llama_tools import logits_in, make_source
from tokenizer_families import AWKWARD, make_tokenizer

from tensorbit import TensorbitError
from tensorbit.dtypes import decode
from tensorbit.evaluate.llama_cpp import LlamaCppNetwork
from tensorbit.export.gguf.writer import write_file
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.gguf.file import GgufFile
from tensorbit.formats.gguf.likeness import require_same_model
from tensorbit.formats.gguf.model import GgufModel
from tensorbit.formats.verify import verify_store

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
QUICK = "--probes=none", "--samples=2", "--sequence-length=24"
DECODED = ["F32", "F16", *(kind.name for kind in gguf.quants._type_traits)]


def save(file, tensors, **metadata):
    """Each tensor is its bytes and its type."""
    writer = gguf.GGUFWriter(file, "llama")
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.fixture(scope="module")
def theirs(llama_cpp, tmp_path_factory):
    """A source, and llama.cpp's Q4_K_M of it, which does not say that Tensorbit had a part in it."""
    folder = tmp_path_factory.mktemp("theirs")
    source = make_source(folder / "source", "llama3", **WIDE)
    write_file(Checkpoint(source), folder / "bf16.gguf")
    maker = "--override-kv", "general.quantized_by=str:someone"
    llama_cpp("llama-quantize", *maker, folder / "bf16.gguf", folder / "theirs.gguf", "Q4_K_M", 1)
    return source, folder / "theirs.gguf"


@pytest.mark.parametrize("name", DECODED)
def test_every_type_is_read_by_rows_as_the_package_reads_it_whole(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]
    data = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape((5, 3, 512), kind), np.uint8)
    store = GgufFile(save(tmp_path / "a.gguf", {"x": (data, kind)}))
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(gguf.GGUFReader(store.path).tensors[0].data, kind)
        np.testing.assert_array_equal(decode(store.read("x"), store.entries["x"].dtype), wanted)
        np.testing.assert_array_equal(decode(store.rows("x", 3, 9), store.entries["x"].dtype), wanted[3:])


@pytest.mark.parametrize("family, type_name", [("llama3", "Q3_K_M"), ("smollm", "IQ4_XS"), ("qwen3", "Q5_1")])
@torch.no_grad()
def test_a_file_is_run_as_llama_cpp_runs_it(family, type_name, llama_cpp, tmp_path):
    source = Checkpoint(make_source(tmp_path / "source", family, **WIDE))
    write_file(source, tmp_path / "bf16.gguf")
    llama_cpp("llama-quantize", tmp_path / "bf16.gguf", tmp_path / "a.gguf", type_name, 1)
    tokens, logits = logits_in(llama_cpp, tmp_path / "a.gguf", AWKWARD[0][:20])
    network = LlamaCppNetwork(GgufModel(GgufFile(tmp_path / "a.gguf"), source, compact=True))
    network.load_on_demand()
    dense = tiny.reference(source.path)(tokens).logits[0].numpy()
    assert np.std(network.model(tokens).logits[0].numpy() - logits) < 0.3 * np.std(dense - logits)


def test_the_commands_take_a_file_whole_split_or_on_the_hub(theirs, llama_cpp, hub, cli, tmp_path):
    source, file = theirs
    (hub.folder / "Q4").mkdir()
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, file, hub.folder / "Q4/tiny")
    first, second, third = sorted(hub.folder.glob("Q4/*"))
    shutil.copy(file, blob := tmp_path / "sha256-0a1b")  # as Ollama keeps it
    names = [file, blob, first, second, f"hf://org/tiny/Q4/{first.name}", f"hf://org/tiny@main/Q4/{third.name}"]
    for name in names:
        assert json.loads(cli("verify", name, "--json").out)["tensor_count"] == 22
        cli("diff", file, name, "--atol=0")
    shown = json.loads(cli("inspect", first, "--json").out)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1}
    assert {row["name"]: row["number_format"] for row in shown["tensors"] if row["bits"]} == types
    assert shown["provenance"]["general.architecture"] == "llama"

    whole, fetched = (json.loads(cli("eval", x, "--against", source, "--json", *QUICK).out) for x in (file, names[-1]))
    assert whole == fetched and whole["judged_by"] == "exported" and 0 < whole["kl_divergence"] < 0.1
    cli("diff", file.with_name("bf16.gguf"), source, "--atol=0")
    assert "q_proj.weight: dtype" in cli("diff", source, file, status=1).out
    cli("diff", source, file, "--atol=0.03")

    third.unlink()
    assert f"{third.name} is not beside it" in cli("verify", first, status=1).err
    assert "holds no Q4/none.gguf" in cli("inspect", "hf://org/tiny/Q4/none.gguf", status=1).err
    assert "is a GGUF file" in cli("tb-run", "--model", file, status=1).err
    with pytest.raises(TensorbitError, match="Give the Hub id or the folder of the model that it was made from"):
        tiny.run_jobs(file, tmp_path / "results")


def nudge_norms(model):
    for name, weight in model.named_parameters():
        weight += 0.01 * torch.randn_like(weight) * ("norm" in name)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"seed": 1}, "its embedding differs"),
        ({"edit": nudge_norms}, "its norms differ from the source's, as those of another fine-tune do"),
        ({"num_hidden_layers": 3}, "it has 2 blocks, and the source 3"),
        ({"intermediate_size": 512}, r"its blk.0.ffn_down.weight has the shape \[256, 256\]"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "its rope.freq_base is 10000"),
        ({}, r"\d+ of its tokens are not the source's"),
    ],
)
def test_a_file_of_another_model_is_refused(changes, cause, theirs, tmp_path):
    other = make_source(tmp_path / "other", "llama3", **WIDE | changes)
    if not changes:
        make_tokenizer("llama2").save_pretrained(other)
    with pytest.raises(TensorbitError, match=f"theirs.gguf is a file of another model: {cause}"):
        require_same_model(GgufModel(GgufFile(theirs[1]), Checkpoint(other)))


def test_a_file_with_folded_factors_is_of_the_same_model(llama_cpp, cli, tmp_path):
    """As those of the releases that did not name themselves in it."""
    source = make_source(tmp_path / "source", "llama3", **WIDE)
    model = tiny.compress(source, tmp_path / "results", target="gguf", bits=4, sparsity="none")
    cli("export", model, "--format=gguf", "--output", tmp_path / "ours.gguf")
    unnamed = (tmp_path / "ours.gguf").read_bytes().replace(b"Tensorbit", b"Anonymous")
    (tmp_path / "ours.gguf").write_bytes(unnamed)
    exported, packed = (
        json.loads(cli("eval", file, "--against", source, "--json", *QUICK).out)["kl_divergence"]
        for file in (tmp_path / "ours.gguf", model)
    )
    assert exported == pytest.approx(packed, rel=0.15)


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "header, cause",
    [
        (struct.pack("<IQQ", 3, 1 << 40, 0), "limit of 65,536 tensors"),
        (struct.pack("<IQQ", 3, 0, 5000), "limit of 4,096 keys"),
        (struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "limit of 64 MiB"),
        (
            struct.pack("<IQQ", 3, 0, 1) + string(b"k") + struct.pack("<IIQ", 9, 8, 3 << 20),
            "limit of 2,097,152 strings",
        ),
        (struct.pack("<IQQ", 3, 0, 1) + string(b"k") + struct.pack("<IIQ", 9, 9, 1), "a value has the type 9"),
        (struct.pack("<IQQ", 3, 1, 0) + string(b"t") + struct.pack("<IQIQ", 1, 32, 999, 0), "has the type 999"),
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<III", 1, 0, 0), "version 1 of GGUF"),
    ],
)
def test_a_header_past_a_limit_is_refused(header, cause, cli, tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + header)
    assert cause in cli("inspect", tmp_path / "a.gguf", status=1).err


def test_a_cut_or_fuzzed_file_is_read_or_refused(tmp_path, request):
    kind = gguf.GGMLQuantizationType.Q8_0
    tensors = {name: (gguf.quantize(np.ones((2, 32), np.float32), kind), kind) for name in "ab"}
    sound = save(tmp_path / "a.gguf", tensors, words=["a", "b"], numbers=[1, 2], rate=0.5).read_bytes()
    file = tmp_path / "b.gguf"
    for length in range(len(sound) - 32):  # beyond lies only padding
        file.write_bytes(sound[:length])
        with pytest.raises(TensorbitError, match="cut short"):
            GgufFile(file)
    chance = random.Random(0)
    refused = 0
    for _ in range(request.config.getoption("--fuzz")):
        data = bytearray(sound)
        data[chance.randrange(len(data))] = chance.choice([0, 1, 8, 9, 127, 255])
        file.write_bytes(data)
        try:
            store = GgufFile(file)
            verify_store(store)
            json.dumps(store.provenance, allow_nan=False)
        except TensorbitError:
            refused += 1
    assert refused
