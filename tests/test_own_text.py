"""Text that a model samples for itself."""

import itertools
import shutil

import pytest
import tiny
import torch

import tensorbit
from tensorbit import TensorbitError
from tensorbit.data import own_chats, own_text
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models import residency
from tensorbit.models.batch_generation import SampleToken, generate_batch
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary


def texts(source, count, length):
    rows = own_text.sample_windows(Network(Checkpoint(source)), count, length, 0, "test")
    assert rows.shape == (count, length)
    return [Vocabulary(Checkpoint(source)).tokenizer.decode(row, skip_special_tokens=False) for row in rows.tolist()]


@pytest.mark.parametrize("draw", [SampleToken(1.0), SampleToken(0.3), SampleToken(0.5, 5)])
@torch.no_grad()
def test_draws_follow_the_model_s_probabilities(llama, draw):
    network, drawn = Network(Checkpoint(llama)), []
    residency.load_whole(network)

    def script():
        drawn.append((yield draw))

    generate_batch(network, [256, 7], [script() for _ in range(20_000)], 2)
    logits = tiny.reference(llama)(torch.tensor([[256, 7]])).logits[0, -1] / draw.temperature
    logits[logits < logits.topk(draw.top_k or 258).values[-1]] = -torch.inf
    wanted, found = 20_000 * logits.softmax(-1), torch.tensor(drawn).bincount(minlength=258)
    assert ((found - wanted).abs() <= 5 * wanted.sqrt() + 2 * (wanted > 0)).all()


@pytest.mark.parametrize("precision, bound", [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@torch.no_grad()
def test_the_batched_attention_kernel_equals_plain_transformers(tmp_path, precision, bound):
    source = tiny.make_model(tmp_path, head_dim=64)
    tokens = torch.randint(256, (3, 40), generator=torch.Generator().manual_seed(0))
    residency.load_whole(network := Network(Checkpoint(source), precision=precision))
    (decoder := Decoder(network))(tokens[:, :2])
    decoder.select([0, 1, 2], 40)
    ours = torch.stack(list(map(decoder, tokens[:, 2:].split(1, 1))), 1)
    theirs = tiny.reference(source)(tokens).logits[:, 2:]
    assert (ours - theirs).abs().max() < bound * (theirs.max() - theirs.min())


def test_a_chat_model_writes_chats_and_prose_and_a_base_model_prose(llama, tmp_path):
    rows = texts(llama, 6, 256)
    assert sum(row.startswith("<user>") and "\n<assistant>" in row for row in rows) == 5
    assert sum(row.startswith("<s>") for row in rows) == 1
    template = shutil.copytree(llama, tmp_path / "base") / "chat_template.jinja"
    for change in (lambda: template.write_text("{{ raise_exception('needs a system turn') }}"), template.unlink):
        change()
        assert all(row.startswith("<s>") for row in texts(template.parent, 6, 12))


def test_the_smoke_test_uses_the_template(finished):
    said = tensorbit.load(finished.model).generate(tiny.QUICK["prompt"], 12, temperature=0, chat=True)
    assert finished.record("smoke", "smoke.json")["text"] == said


def test_a_probe_is_never_taken_for_calibration(llama, monkeypatch):
    encode = Vocabulary(Checkpoint(llama)).encode
    written = [own_chats.Chat(encode(text), ended=True) for text in (" What is the capital of Italy?", "Why so?")]
    for name in ("_quiz", "_requests"):
        monkeypatch.setattr(own_chats.ChatWriter, name, lambda *_: written)
    whole = "".join(texts(llama, 4, 256))
    assert "Why so?" in whole and "Italy" not in whole


def test_sampling_resumes_with_the_same_windows(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(residency, "MOST_ROWS", 2)
    monkeypatch.setattr("tensorbit.stages.windows.PAUSE", 0)
    calls, real, dies_at = [], own_text.generate_batch, itertools.repeat(None)

    def counted(*arguments):
        if len(calls) == next(dies_at):
            raise TensorbitError("killed")
        calls.append(real(*arguments))

    def sample(name):
        calls.clear()
        run = tiny.run_jobs(llama, tmp_path / name, "calibrate", calibration_samples=36)
        return run.record("windows", "windows.json")["record"]["windows_sha256"], len(calls)

    monkeypatch.setattr(own_text, "generate_batch", counted)
    (unbroken, batches), dies_at = sample("unbroken"), itertools.chain([2] * 3, itertools.repeat(None))
    with pytest.raises(TensorbitError, match="killed"):
        sample("broken")
    assert batches == 3 and sample("broken") == (unbroken, 1)
