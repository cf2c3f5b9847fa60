"""Classifiers, embedding models and rerankers, against transformers and sentence-transformers."""

import json

import numpy as np
import onnx
import onnxruntime
import openai
import pytest
import tiktoken
import tiny
import torch
import transformers
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from served import KEY, serving_here
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tensorbit
from tensorbit.compress.moments import Moments
from tensorbit.formats.container import Container

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz"]
TEXTS = ["a b c d e f g", "h i", "j k l m"]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "hidden_dim": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "initializer_range": 0.15,
}
# Two runtimes with the same fp32 weights differ only in the order of their sums.
SAME_EMBEDDING = 1e-5  # of a vector of length 1
SAME_OUTPUT = 1e-4  # of logits, which are larger, or after ONNX Runtime has fused operations
KINDS = {
    "bert": ("AutoModel", {}),
    "roberta": ("AutoModelForSequenceClassification", {"num_labels": 1, "type_vocab_size": 1}),
    "distilbert": ("AutoModelForSequenceClassification", {"num_labels": 3}),
    "modernbert": ("AutoModelForTokenClassification", {"num_labels": 3, "local_attention": 4}),
}


def make_encoder(folder, kind, pooling="mean_tokens"):
    torch.manual_seed(0)
    auto, settings = KINDS[kind]
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2)
    getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **ends, **settings)
    ).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=names
    ).save_pretrained(folder)
    if kind == "bert":
        steps = enumerate([("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")])
        modules = [
            {"idx": i, "name": str(i), "path": x, "type": f"sentence_transformers.models.{y}"} for i, (x, y) in steps
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
        (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    return folder


@pytest.fixture
def data(tmp_path):
    random = np.random.default_rng(0)
    rows = [random.choice(WORDS[4:], random.integers(2, 12)).tolist() for _ in range(600)]
    records = [{"text": " ".join(row), "label": len(row) % 3} for row in rows]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def run(source, data, *arguments, **settings):
    common = {"calibration": data, "calibration_samples": 24, "evaluation_samples": 16}
    return tiny.run_jobs(source, data.parent / "results", *arguments, **common | settings)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("bert", {"strategy": "BlockOBS", "keep_dense": 0.2}),
        pytest.param("roberta", {"strategy": "BlockOBS"}, marks=pytest.mark.slow),
        pytest.param("distilbert", {"strategy": "OneShot"}, marks=pytest.mark.slow),
        pytest.param("modernbert", {"strategy": "BlockOBS", "distill_tokens": "2k"}, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_folder_to_predictions(kind, settings, data, cli, tmp_path):
    source = make_encoder(tmp_path / "source", kind)
    with torch.enable_grad():
        done = run(source, data, **settings)
    out = tmp_path / "hf"
    cli("export", done.model, "--output", out)
    model = tensorbit.load(done.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    reference = getattr(transformers, KINDS[kind][0]).from_pretrained(out)
    quality = done.record("evaluate", "quality.json")
    passage = ["--passage", "a"] if kind == "roberta" else []
    printed = cli("tb-run", "--model", done.model, "--prompt", TEXTS[0], *passage).out
    if kind == "bert":
        wanted = SentenceTransformer(str(out)).encode(TEXTS)
        np.testing.assert_allclose([json.loads(printed), *model.embed(TEXTS)[1:]], wanted, atol=SAME_EMBEDDING)
        assert 0.7 < quality["cosine"] < 1 and "cosine" in (done.folder("report") / "summary.txt").read_text()
    elif kind == "roberta":
        wanted = reference(**tokenizer([TEXTS[0]] * 4, ["a", *TEXTS], padding=True, return_tensors="pt")).logits[:, 0]
        np.testing.assert_allclose([float(printed), *model.rerank(TEXTS[0], TEXTS)], wanted, atol=SAME_OUTPUT)
        assert quality["rank_correlation"] > 0
    elif kind == "distilbert":
        wanted = [
            f"LABEL_{x}" for x in reference(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.argmax(1)
        ]
        assert model.classify(TEXTS) == wanted and printed == f"{wanted[0]}\n"
        (few := tmp_path / "few.jsonl").write_text(
            "\n".join(json.dumps({"text": x, "label": y}) for x, y in zip(TEXTS, wanted, strict=True))
        )
        assert (
            json.loads(cli("eval", done.model, "--against", source, "--text", few, "--json").out)["pruned_accuracy"]
            == 1
        )
        assert "dense_accuracy" in quality
    else:
        wanted = reference(**tokenizer(TEXTS[2], return_tensors="pt")).logits[0, 1:-1].argmax(1)
        assert model.classify(TEXTS)[2] == [(x, f"LABEL_{y}") for x, y in zip("jklm", wanted, strict=True)]
        assert printed.startswith("a\tLABEL_")
    with pytest.raises(tensorbit.TensorbitError, match="or call"):
        model.generate("a")


def test_padding_stays_out_of_the_statistics(data, tmp_path, monkeypatch):
    counted = []
    gram = Moments.gram
    monkeypatch.setattr(Moments, "gram", lambda self: counted.append(self.tokens) or gram(self))
    data.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    run(make_encoder(tmp_path / "source", "bert"), data, "prune")
    assert set(counted) == {13 + 2 * 3}
    with pytest.raises(tensorbit.TensorbitError, match=r"calibration does not suit.*embeds.*a text file"):
        run(tmp_path / "source", data, calibration="self")


@pytest.mark.parametrize(
    "pooling", ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
)
def test_every_pooling(pooling, tmp_path):
    model = tensorbit.load(source := make_encoder(tmp_path, "bert", pooling))
    long = [*TEXTS, "a " * 99]
    reference = SentenceTransformer(str(source))
    np.testing.assert_allclose(model.embed(long, truncate=True), reference.encode(long), atol=SAME_EMBEDDING)
    with pytest.raises(tensorbit.TensorbitError, match="101 tokens or more, and the model takes 64"):
        model.embed(long)


def test_served_embeddings_are_shortened_truncated_and_never_of_foreign_tokens(tmp_path, monkeypatch):
    source = make_encoder(tmp_path, "bert")
    long = [*TEXTS, "a b " * 9000]
    wanted = SentenceTransformer(str(source), truncate_dim=8).encode(long, normalize_embeddings=True)
    with serving_here(source, truncate=True) as client:
        reply = client.embeddings.create(model="m", input=long, dimensions=8)
        np.testing.assert_allclose([x.embedding for x in reply.data], wanted, atol=SAME_EMBEDDING)
        for options, cause in (
            ({"input": ["a"] * 2049}, "at most 2048"),
            ({"extra_body": {"truncate": False}}, "takes 64"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.embeddings.create(**{"model": "m", "input": long} | options)

        # LangChain sends OpenAI's own tokens. This stands in for that vocabulary, which would be downloaded.
        ranks = {bytes([byte]): (byte + 192) % 256 for byte in range(256)}
        foreign = tiktoken.Encoding("foreign", pat_str=r"\S", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "get_encoding", lambda _: foreign)
        settings = {"model": "m", "base_url": str(client.base_url), "api_key": KEY, "dimensions": 8}
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**settings).embed_documents(TEXTS)
        found = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_documents(TEXTS)
        np.testing.assert_allclose(found, wanted[:3], atol=SAME_EMBEDDING)


def test_served_reranking(tmp_path):
    source = make_encoder(tmp_path, "roberta")
    wanted = CrossEncoder(str(source)).rank("a b", TEXTS, top_k=2)
    with serving_here(source) as client:
        body = {"query": "a b", "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
        results = client.raw.post("/v1/rerank", json=body).json()["results"]
        assert client.raw.post("/v1/embeddings", json={"input": "a"}).status_code == 400
    for found, item in zip(results, wanted, strict=True):
        assert (found["index"], found["document"]["text"]) == (item["corpus_id"], TEXTS[item["corpus_id"]])
        assert found["relevance_score"] == pytest.approx(item["score"], abs=SAME_OUTPUT)


@pytest.mark.slow
def test_bits_distillation_onnx_and_the_server(data, cli, tmp_path):
    done = run(make_encoder(tmp_path / "source", "bert"), data, bits=4, distill_tokens="12k", distill_rate=0.01)
    curve = Container(done.model).provenance["distillation"]["curve"]
    assert curve[-1][1] < 0.9 * curve[0][1]
    for kind in ("hf", "onnx-fp32"):
        cli("export", done.model, "--format", kind, "--output", tmp_path / kind)
    reference = SentenceTransformer(str(tmp_path / "hf"))
    file = tmp_path / "onnx-fp32/model.onnx"
    inputs = dict(reference.tokenizer(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np"))
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(file).run(None, inputs)[0], reference.encode(TEXTS), atol=SAME_OUTPUT
    )
    wide = [x for x in map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer) if x.shape == (32, 64)]
    assert [(x.T.reshape(-1, 4) != 0).sum(1).max() for x in wide] == [2, 2]
    assert b"site-packages" not in file.read_bytes()

    with serving_here(done.model) as client:
        reply = client.embeddings.create(model="m", input=TEXTS)
        # The integer kernels round their inputs to 8 bits, and the export does not.
        np.testing.assert_allclose([x.embedding for x in reply.data], reference.encode(TEXTS), atol=0.02)
        (one,) = client.embeddings.create(
            model="m", input=reference.tokenizer.encode(TEXTS[0]), encoding_format="float"
        ).data
        # Alone and in a batch, a value may round to neighbouring levels.
        assert one.embedding == pytest.approx(reply.data[0].embedding, abs=0.01)
        assert reply.usage.total_tokens == 19
        for route, body in (
            ("embeddings", {"input": "a " * 99}),
            ("embeddings", {"input": "a", "dimensions": 33}),
            ("completions", {"prompt": "a"}),
        ):
            assert client.raw.post(f"/v1/{route}", json=body).status_code == 400


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"sparsity": "none", "bits": 8}, {"max_size": "180kB"}], ids=["8", "mixed"])
def test_integers_stay_integers_in_onnx(settings, data, cli, tmp_path):
    source = make_encoder(tmp_path / "source", "bert")
    done = run(source, data, target="onnx", **settings)
    file = done.model.parent / "onnx/model.onnx"
    operators = [node.op_type for node in onnx.load(file).graph.node]
    at_8_bits = sum(x.bits == 8 for name, x in Container(done.model).entries.items() if "layer." in name)
    assert (operators.count("DynamicQuantizeMatMul"), operators.count("MatMulNBits")) == (at_8_bits, 12 - at_8_bits)
    assert "GatherBlockQuantized" in operators
    cli("export", done.model, "--output", tmp_path / "hf")
    reference = SentenceTransformer(str(tmp_path / "hf"))
    inputs = dict(reference.tokenizer(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np"))
    # ONNX Runtime rounds each layer's inputs to 8 bits.
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(file).run(None, inputs)[0], reference.encode(TEXTS), atol=0.02
    )


@pytest.mark.slow
def test_a_model_that_the_fast_product_harms_gets_the_exact_one(data, cli, tmp_path, monkeypatch):
    done = run(make_encoder(tmp_path / "source", "bert"), data, "merge", target="onnx", sparsity="none", bits=8)
    monkeypatch.setattr(
        "tensorbit.export.onnx.integers._RowScaledLinear.forward",
        lambda self, inputs: inputs @ torch.ones(self.levels.shape),
    )
    assert "slower one" in cli("export", done.model, "--format=onnx", "--output", tmp_path / "onnx").err
    assert [node.op_type for node in onnx.load(tmp_path / "onnx/model.onnx").graph.node].count("MatMulNBits") == 12


@pytest.mark.slow
def test_a_vision_transformer_with_bits_distillation_labels_and_onnx(cli, tmp_path):
    (tmp_path / "images").mkdir()
    tiny.make_images(tmp_path / "images/LABEL_1", 30)
    done = run(
        tiny.make_vit(tmp_path / "vit"),
        tmp_path / "images",
        calibration_samples=6,
        evaluation_samples=4,
        bits=8,
        distill_tokens="2k",
    )
    assert "dense_accuracy" in done.record("evaluate", "quality.json")
    assert Container(done.model).provenance["distillation"]
    cli("export", done.model, "--format=onnx", "--output", tmp_path / "onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(
        None, {"pixel_values": np.zeros((1, 3, 32, 32), "f")}
    )
    assert logits.shape == (1, 5)


@pytest.mark.parametrize(
    "named_twice, calibration_samples, warns", [(False, 24, False), (True, 24, True), (False, 600, True)]
)
def test_only_samples_that_were_not_held_out_get_a_warning(data, tmp_path, named_twice, calibration_samples, warns):
    source = make_encoder(tmp_path / "source", "distilbert")
    evaluation = data if named_twice else "self"
    done = run(source, data, "windows", evaluation=evaluation, calibration_samples=calibration_samples)
    warnings = [json.loads(file.read_text())["warnings"] for file in done.results.rglob("windows.json")]
    assert len(warnings) == 2 and ("flatters the model" in str(warnings)) == warns


@pytest.mark.parametrize("calibration_samples, warns", [(4, False), (10, True)])
def test_only_images_that_overlap_get_a_warning(tmp_path, calibration_samples, warns):
    images = tiny.make_images(tmp_path / "images", count=10)
    source = tiny.make_vit(tmp_path / "source")
    done = run(source, images, "windows", calibration_samples=calibration_samples, evaluation_samples=4)
    assert any("flatters the model" in file.read_text() for file in done.results.rglob("windows.json")) == warns
