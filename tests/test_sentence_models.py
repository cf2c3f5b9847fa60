"""Embedding models, rerankers and classifiers as they are published, and how they are judged on searches."""

import json
import shlex

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from test_encoders import SAME_EMBEDDING, SAME_OUTPUT, TEXTS, WORDS, make_encoder, run

import tensorbit
from tensorbit import TensorbitError


def edit_json(file, **changes):
    settings = json.loads(file.read_text()) if file.exists() else {}
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(settings | changes))


def set_modules(folder, *after_pooling):
    kinds = ["Transformer", "Pooling", *after_pooling]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def add_dense(folder, inputs, outputs, activation, **settings):
    edit_json(
        folder / "config.json", in_features=inputs, out_features=outputs, activation_function=activation, **settings
    )
    weights = {"linear.weight": torch.randn(outputs, inputs) / 4}
    if settings.get("bias", True):
        weights["linear.bias"] = torch.randn(outputs)
    save_file(weights, folder / "model.safetensors")


@pytest.fixture
def with_dense(tmp_path):
    source = make_encoder(tmp_path / "source", "bert")
    set_modules(source, "Dense", "Dense", "LayerNorm", "Normalize")
    add_dense(source / "2_Dense", 32, 24, "torch.nn.modules.activation.Tanh")
    add_dense(source / "3_Dense", 24, 24, "torch.nn.modules.linear.Identity", bias=False, use_residual=True)
    edit_json(source / "4_LayerNorm/config.json", dimension=24)
    save_file({"norm.weight": torch.randn(24), "norm.bias": torch.randn(24)}, source / "4_LayerNorm/model.safetensors")
    return source


@pytest.fixture
def pairs(tmp_path):
    """Each query is some of its passage's words."""
    random = np.random.default_rng(0)
    passages = [random.choice(WORDS[4:], random.integers(5, 12)).tolist() for _ in range(60)]
    records = [{"query": " ".join(words[:4]), "passage": " ".join(words)} for words in passages]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.slow
def test_a_size_for_onnx_counts_the_modules_after_the_pooling(tmp_path, pairs):
    source = make_encoder(tmp_path / "source", "bert")
    set_modules(source, "Dense", "Normalize")
    add_dense(source / "2_Dense", 32, 2048, "torch.nn.modules.activation.Tanh")
    found = tiny.run_jobs(source, tmp_path / "results", "export", calibration=pairs, target="onnx", max_size="1MB")
    assert 4 * 32 * 2048 < (found.model.parent / "onnx/model.onnx").stat().st_size <= 1_000_000


def test_modules_after_the_pooling(with_dense):
    wanted = SentenceTransformer(str(with_dense)).encode(TEXTS)
    np.testing.assert_allclose(tensorbit.load(with_dense).embed(TEXTS), wanted, atol=SAME_EMBEDDING)
    edit_json(with_dense / "2_Dense/config.json", activation_function="os.system")
    with pytest.raises(TensorbitError, match=r"activation is os\.system"):
        tensorbit.load(with_dense)
    (with_dense / "2_Dense/model.safetensors").rename(with_dense / "2_Dense/pytorch_model.bin")
    with pytest.raises(TensorbitError, match=r"lacks 2_Dense/model\.safetensors"):
        tensorbit.load(with_dense)


@pytest.mark.slow
def test_those_modules_reach_every_export(with_dense, pairs, cli, tmp_path):
    done = run(with_dense, pairs)
    for kind in ("hf", "onnx-fp32"):
        cli("export", done.model, "--format", kind, "--output", tmp_path / kind)
    reference = SentenceTransformer(str(tmp_path / "hf"))
    np.testing.assert_allclose(tensorbit.load(done.model).embed(TEXTS), reference.encode(TEXTS), atol=SAME_OUTPUT)
    inputs = dict(reference.tokenizer(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np"))
    vectors, _ = onnxruntime.InferenceSession(tmp_path / "onnx-fp32/model.onnx").run(None, inputs)
    np.testing.assert_allclose(vectors, reference.encode(TEXTS), atol=SAME_OUTPUT)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token", "weightedmean_tokens", "lasttoken"])
def test_a_default_prompt_and_fewer_dimensions(pooling, include_prompt, tmp_path):
    source = make_encoder(tmp_path, "bert", pooling)
    edit_json(source / "1_Pooling/config.json", include_prompt=include_prompt)
    edit_json(source / "tokenizer_config.json", sep_token="[SEP]")
    settings = {"prompts": {"query": "q u e "}, "default_prompt_name": "query", "truncate_dim": 20}
    edit_json(source / "config_sentence_transformers.json", **settings)
    wanted = SentenceTransformer(str(source)).encode(TEXTS)
    assert wanted.shape == (3, 20)
    np.testing.assert_allclose(tensorbit.load(source).embed(TEXTS), wanted, atol=SAME_EMBEDDING)


def make_decoder(folder, auto, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", **tiny.FAMILIES["qwen3"], **settings)
    getattr(transformers, auto).from_config(config).save_pretrained(folder)
    tiny.save_tokenizer(folder, chat=True)  # as published ones keep the template of their base model
    edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    return folder


def suggested_command(capsys):
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("run it")]
    return shlex.split(line.removeprefix("run it"))


def test_an_embedder_whose_config_names_a_language_model(pairs, capsys, tmp_path):
    source = make_decoder(tmp_path / "source", "AutoModel")
    edit_json(source / "config.json", architectures=["Qwen3ForCausalLM"])
    set_modules(source, "Normalize")
    edit_json(source / "1_Pooling/config.json", embedding_dimension=32, pooling_mode="lasttoken")
    done = run(source, pairs, sparsity="none", bits=8)
    assert suggested_command(capsys) == ["tb-run", "--model", str(done.model)]
    assert done.record("evaluate", "quality.json")["cosine"] > 0.999
    wanted = SentenceTransformer(str(source)).encode(TEXTS)
    np.testing.assert_allclose(tensorbit.load(done.model).embed(TEXTS), wanted, atol=0.02)  # at 8 bits


@torch.no_grad()
def test_a_scorer_without_a_padding_token(pairs, cli, capsys, tmp_path):
    source = make_decoder(tmp_path / "source", "AutoModelForSequenceClassification", num_labels=1)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    passages = [*TEXTS, "ends in the first token!", "ends as padding would</s>"]
    wanted = [reference(**tokenizer("a", text, return_tensors="pt")).logits.item() for text in passages]
    np.testing.assert_allclose(tensorbit.load(source).rerank("a", passages), wanted, atol=SAME_OUTPUT)
    found = run(source, pairs, sparsity="none", bits=8).record("evaluate", "quality.json")["retrieval"]
    assert (found["queries"], found["candidates"]) == (16, 8) and "recall_at_10" not in found
    assert np.isfinite(float(cli(*suggested_command(capsys)).out))


def test_every_label_that_holds(pairs, cli, tmp_path):
    source = make_encoder(tmp_path / "source", "distilbert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    model.config.problem_type = "multi_label_classification"
    model.classifier.bias.data = torch.tensor([6.0, -9, 12])
    model.save_pretrained(source)
    done = run(source, pairs, bits=8, strategy="BlockOBS")
    assert tensorbit.load(done.model).classify(TEXTS) == [["LABEL_2", "LABEL_0"]] * 3
    assert cli("tb-run", "--model", done.model, "--prompt", "a b").out == "LABEL_2\nLABEL_0\n"
    assert done.record("evaluate", "quality.json")["top1_agreement"] == 1


def test_recall_and_speed_are_reported_and_judged(pairs, cli, tmp_path):
    source = make_encoder(tmp_path / "source", "bert")
    text = tiny.make_text(tmp_path / "text.txt")
    done = run(source, text, evaluation=pairs, evaluation_samples=60, sparsity="1:8", method="magnitude")
    quality = done.record("evaluate", "quality.json")
    cli("export", done.model, "--output", tmp_path / "hf")
    records = [json.loads(line) for line in pairs.read_text().splitlines()]
    queries, corpus = ({str(i): record[key] for i, record in enumerate(records)} for key in ("query", "passage"))
    evaluator = InformationRetrievalEvaluator(queries, corpus, {key: {key} for key in queries}, mrr_at_k=[60])
    for side, folder in (("dense", source), ("compressed", tmp_path / "hf")):
        wanted = evaluator(SentenceTransformer(str(folder)))
        for ours, theirs in (("recall_at_1", "recall@1"), ("recall_at_10", "recall@10"), ("mrr", "mrr@60")):
            assert quality["retrieval"][ours][side] == pytest.approx(wanted[f"cosine_{theirs}"], abs=1e-4)

    summary = (done.folder("report") / "summary.txt").read_text()
    assert "for 60 queries, each among 60 passages" in summary and "for each in a batch of 16" in summary
    assert "CPU time for one sample" in (done.folder("report") / "report.html").read_text()
    judged = json.loads(cli("eval", done.model, "--against", source, "--text", pairs, "--json").out)
    assert judged["retrieval"] == quality["retrieval"]
    assert sum("recall" in sign["text"] or "MRR" in sign["text"] for sign in judged["evidence"]) == 3
