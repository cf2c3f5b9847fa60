"""Every family goes from a folder to text, and agrees with plain transformers."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import tensorbit
from benchmarks import architectures
from benchmarks.tiny_configs import tiny_model
from tensorbit.cli.main import main
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.container import Container
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.models.streaming import Streamer
from tensorbit.runtime.engine import replay

CASES = {
    **{family: (family, {}) for family in tiny.FAMILIES},
    "mixtral-fused": ("mixtral", {"save": {"save_original_format": False}}),
    "gpt-neox": ("gpt_neox", {**tiny.LLAMA}),  # parallel residuals
    "bloom": ("bloom", {**tiny.COMMON, "hidden_size": 32, "n_layer": 2, "n_head": 4}),  # blocks return tuples
}
FP32_ERROR = 1e-4  # of sums that are taken in another order


@pytest.fixture(params=CASES)
def source(request, tmp_path):
    family, settings = CASES[request.param]
    return tiny.make_model(tmp_path / "source", family, **settings)


@torch.no_grad()
def test_streaming_equals_the_whole_forward_pass(source):
    windows = torch.randint(256, (3, 20), generator=torch.Generator().manual_seed(0))
    streamer = Streamer(Network(Checkpoint(source)), windows)
    final = streamer.through("test")
    with streamer.network.loaded(OUTSIDE):
        logits = torch.stack([streamer.logits(i, final[i]) for i in range(3)])
    torch.testing.assert_close(logits, tiny.reference(source)(windows).logits, atol=FP32_ERROR, rtol=FP32_ERROR)


@pytest.mark.parametrize("length", [4, 12])  # within the sliding windows, and beyond them
@torch.no_grad()
def test_the_sampler_s_cache_equals_the_whole_forward_pass(source, length):
    windows = torch.randint(256, (3, length), generator=torch.Generator().manual_seed(0))
    network = Network(Checkpoint(source))
    network.load_on_demand()
    windows[:, 0], decoder = 5, Decoder(network)
    decoder(windows[:1, :1])
    decoder.select([0, 0, 0], length)
    decoder(windows[:, 1:2])
    decoder.select([2, 0], length)
    logits = torch.stack(list(map(decoder, windows[[2, 0], 2:].split(1, 1))), 1)
    torch.testing.assert_close(
        logits, tiny.reference(source)(windows).logits[[2, 0], 2:], atol=FP32_ERROR, rtol=FP32_ERROR
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "source, strategy",
    [
        *((case, "Iterative") for case in CASES),
        *((case, "BlockOBS") for case in ("llama", "gemma2", "gpt2", "mixtral-fused", "gpt-neox", "bloom")),
    ],
    indirect=["source"],
)
@torch.no_grad()
def test_folder_to_text(source, tmp_path, strategy):
    keep_dense = 0.2 if strategy == "BlockOBS" else 0.0
    run = tiny.run_jobs(source, tmp_path / "results", strategy=strategy, keep_dense=keep_dense)
    assert main(["export", str(run.model), "--format", "hf", "--output", str(tmp_path / "hf")]) == 0
    before, after = load_file(source / "model.safetensors"), load_file(tmp_path / "hf/model.safetensors")
    entries = Container(run.model).entries
    assert before.keys() == after.keys()
    for name, tensor in after.items():
        if entries[name].pattern:
            groups = (tensor.T if entries[name].transposed else tensor).reshape(-1, 4)
            assert (groups != 0).sum(1).max() == 2 and tensor.dtype == before[name].dtype
            assert not any(word in name for word in ("embed", "wte", "wpe", "lm_head", "norm", "gate."))
        else:
            assert torch.equal(tensor, before[name])
    layers = run.record("merge", "layers.json")
    assert strategy == "BlockOBS" or all(layer["pruned"] and not layer["note"] for layer in layers)

    model, tokens = tensorbit.load(run.model), list(range(40, 70))  # far beyond the sliding windows
    logits = replay(model._runner.engine, tokens[:11], tokens[11:])
    expected = tiny.reference(tmp_path / "hf")(torch.tensor([tokens])).logits[0, 10:].numpy()
    assert np.abs(logits - expected).max() < FP32_ERROR * np.ptp(expected)
    assert model.generate("Once upon", 12, temperature=0) == run.record("smoke", "smoke.json")["text"]


@pytest.mark.parametrize("strategy", ["Iterative", "BlockOBS"])
@torch.no_grad()
def test_vision_transformer(tmp_path, strategy):
    images = tiny.make_images(tmp_path / "images")
    source = tiny.make_vit(tmp_path / "vit")
    run = tiny.run_jobs(source, tmp_path / "results", calibration=images, calibration_samples=6, strategy=strategy)
    assert not run.graph.of("windows")[0].user_files.keys() & run.graph.of("windows")[1].user_files.keys()
    assert main(["export", str(run.model), "--output", str(tmp_path / "hf")]) == 0
    exported = transformers.ViTForImageClassification.from_pretrained(tmp_path / "hf")
    assert (exported.vit.layers[1].mlp.fc2.weight == 0).float().mean() == 0.5
    from tensorbit.data.images import load_images

    best = exported(load_images(Checkpoint(source), [images / "1.png"])).logits.argmax().item()
    assert tensorbit.load(run.model).classify(images / "1.png") == exported.config.id2label[best]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["jamba", "bamba", "nemotron_h", "gpt_oss", "llama4_text", "deepseek_v3", "gemma4_text", "openai-gpt"]
)
def test_one_of_each_kind(kind, tmp_path):
    assert architectures.outcome(kind, tmp_path) == (architectures.WORKS, "")
    (container,) = tmp_path.rglob("model.tbm")
    layers = json.loads(container.with_name("layers.json").read_text())
    assert sum(layer["pruned"] and not layer["note"] for layer in layers) > 0.8 * len(layers)


@pytest.mark.slow
def test_experts_that_lie_inputs_first(cli, tmp_path):
    tiny_model("gpt_oss").save_pretrained(source := tmp_path / "source")
    tiny.save_tokenizer(source, chat=False)
    run = tiny.run_jobs(source, tmp_path / "results", "smoke", bits=8, distill_tokens=64)
    for kind in ("hf", "tb01"):
        cli("export", run.model, "--format", kind, "--output", tmp_path / kind)
        cli("diff", run.model, tmp_path / kind, "--atol", 0)
    experts = load_file(tmp_path / "hf/model.safetensors")["model.layers.0.mlp.experts.down_proj"]
    assert (experts.mT.reshape(-1, 4) != 0).sum(1).max() == 2


@pytest.mark.slow
def test_a_wrapper_s_language_model_is_pruned_and_its_tower_listed(cli, tmp_path):
    tiny_model("gemma3").save_pretrained(source := tmp_path / "source")
    tiny.save_tokenizer(source, chat=False)
    run = tiny.run_jobs(source, tmp_path / "results")
    pruned = [name for name, entry in Container(run.model).entries.items() if entry.pattern]
    assert len(pruned) == 28 and all("language_model" in name for name in pruned)
    assert "vision_tower" in (run.folder("report") / "report.html").read_text()


def test_a_weight_that_is_not_loaded_is_read_when_used(llama):
    weight, tensors = Network(Checkpoint(llama)).blocks[1].mlp.up_proj.weight, load_file(llama / "model.safetensors")
    assert torch.equal(weight.T[:5] * 2, tensors["model.layers.1.mlp.up_proj.weight"].float().T[:5] * 2)
