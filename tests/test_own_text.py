"""Text that a model samples for itself."""

import json
import shutil

import pytest
import tiny
import torch

import tensorbit
from tensorbit import TensorbitError
from tensorbit.data import broad_text
from tensorbit.formats.arrays import load_array
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models import residency
from tensorbit.models.decoder import Decoder
from tensorbit.models.network import Network
from tensorbit.models.vocabulary import Vocabulary
from tensorbit.recipe import parse_recipes, without_default
from tensorbit.runtime.sampler import Sampling
from tensorbit.runtime.scripted import run_in_lockstep
from tensorbit.writing import own_chats, own_text


def texts(source, count, length):
    rows = own_text.sample_windows(Network(Checkpoint(source)), count, length, 0, "test")
    assert rows.shape == (count, length)
    return [Vocabulary(Checkpoint(source)).tokenizer.decode(row, skip_special_tokens=False) for row in rows.tolist()]


@pytest.mark.parametrize("draw", [Sampling(1.0), Sampling(0.3), Sampling(0.5, 5)])
@torch.no_grad()
def test_draws_follow_the_model_s_probabilities(llama, draw):
    network = Network(Checkpoint(llama))
    drawn = []
    residency.load_whole(network)

    def row():
        yield from (256, 7)
        drawn.append((yield draw))

    run_in_lockstep(network, [row() for _ in range(20_000)], 2)
    logits = tiny.reference(llama)(torch.tensor([[256, 7]])).logits[0, -1] / draw.temperature
    logits[logits < logits.topk(draw.top_k or 258).values[-1]] = -torch.inf
    expected = 20_000 * logits.softmax(-1)
    counts = torch.tensor(drawn).bincount(minlength=258)
    # Five standard deviations, and two draws more for a rare token. One outside the top k is never drawn.
    allowed = torch.where(expected > 0, 5 * expected.sqrt() + 2, 0)
    assert ((counts - expected).abs() <= allowed).all()


@pytest.mark.slow
# As a share of the logits' range: fp32 differs in the order of its sums, and bf16 rounds each value by up to 0.4%.
@pytest.mark.parametrize("precision, bound", [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@torch.no_grad()
def test_the_batched_attention_kernel_equals_plain_transformers(tmp_path, precision, bound):
    source = tiny.make_model(tmp_path, head_dim=64)
    tokens = torch.randint(256, (3, 40), generator=torch.Generator().manual_seed(0))
    network = Network(Checkpoint(source), precision=precision)
    residency.load_whole(network)
    decoder = Decoder(network)
    decoder(tokens[:, :2])
    decoder.select([0, 1, 2], 40)
    logits = torch.stack(list(map(decoder, tokens[:, 2:].split(1, 1))), 1)
    expected = tiny.reference(source)(tokens).logits[:, 2:]
    assert (logits - expected).abs().max() < bound * (expected.max() - expected.min())


@pytest.mark.slow
def test_a_chat_model_writes_chats_and_prose_and_a_base_model_prose(llama, tmp_path):
    rows = texts(llama, 6, 256)
    assert sum(row.startswith("<user>") and "\n<assistant>" in row for row in rows) == 4
    assert sum(row.startswith("<s>") for row in rows) == 2
    template = shutil.copytree(llama, tmp_path / "base") / "chat_template.jinja"
    template.write_text("{{ raise_exception('needs a system turn') }}")
    assert all(row.startswith("<s>") for row in texts(template.parent, 6, 12))
    template.unlink()
    assert all(row.startswith("<s>") for row in texts(template.parent, 6, 12))


def test_the_smoke_test_uses_the_template(finished):
    answer = tensorbit.load(finished.model).generate(tiny.QUICK["prompt"], 12, temperature=0, chat=True)
    assert finished.record("smoke", "smoke.json")["text"] == answer


def test_a_probe_is_never_taken_for_calibration(llama, monkeypatch):
    encode = Vocabulary(Checkpoint(llama)).encode
    written = [own_chats.Chat(encode(text), ended=True) for text in (" What is the capital of Italy?", "Why so?")]
    for name in ("_quiz", "_requests"):
        monkeypatch.setattr(own_chats.ChatWriter, name, lambda *_: written)
    whole = "".join(texts(llama, 4, 256))
    assert "Why so?" in whole and "Italy" not in whole


@pytest.mark.slow
def test_sampling_resumes_with_the_same_windows(tmp_path, monkeypatch):
    source = tiny.make_model(tmp_path / "source")
    monkeypatch.setattr(residency, "MOST_ROWS", 2)
    monkeypatch.setattr("tensorbit.stages.windows.PAUSE", 0)
    batches = []
    dies_after = None

    def counted(*arguments):
        if len(batches) == dies_after:
            raise TensorbitError("killed")
        batches.append(run_in_lockstep(*arguments))

    def sample(name):
        batches.clear()
        run = tiny.run_jobs(source, tmp_path / name, "calibrate", calibration_samples=48)
        return run.record("windows", "windows.json")["record"]["windows_sha256"]

    monkeypatch.setattr(own_text, "run_in_lockstep", counted)
    unbroken = sample("unbroken")
    assert len(batches) == 3
    dies_after = 2
    with pytest.raises(TensorbitError, match="killed"):
        sample("broken")
    dies_after = None
    assert sample("broken") == unbroken
    assert len(batches) == 1


def test_sampling_starts_again_where_its_pieces_no_longer_fit(llama, monkeypatch):
    """As when a run that began on a GPU goes on with a CPU, whose batches are smaller."""

    def sample(rows, **resuming):
        monkeypatch.setattr(residency, "MOST_ROWS", rows)
        return own_text.sample_windows(Network(Checkpoint(llama)), 6, 8, 0, "test", {}, **resuming)

    pieces = []
    sample(3, keep=lambda so_far: pieces.append(so_far[-1]))
    assert torch.equal(sample(2, done=pieces), sample(2))


@torch.no_grad()
def test_a_large_model_is_multiplied_from_its_stored_weights(tmp_path, monkeypatch):
    source = tiny.make_model(tmp_path, "gpt2")  # which has biases, and matrices that are stored transposed
    network = Network(Checkpoint(source))
    widened = residency.weight_bytes(network)
    monkeypatch.setattr(residency, "MOST_WIDENED_BYTES", 0)
    assert residency.weight_bytes(network) == widened / 2
    residency.load_whole(network)
    tokens = torch.arange(40, 54).view(2, 7)
    torch.testing.assert_close(network.model(tokens).logits, tiny.reference(source)(tokens).logits, atol=1e-4, rtol=0)


def test_a_large_model_in_fp32_takes_smaller_batches(llama, monkeypatch):
    network = Network(Checkpoint(llama))
    monkeypatch.setattr(residency, "LEAST_CACHE_BYTES", 30 * 4096 * residency.token_bytes(network))
    assert residency.batch_rows(network, 4096) == 30
    monkeypatch.setattr(residency, "MOST_WIDENED_BYTES", 0)
    assert residency.batch_rows(network, 4096) == 20


def test_the_default_text_is_broad_and_evaluation_shares_none_of_it(llama):
    network = Network(Checkpoint(llama))
    calibration, evaluation = (
        own_text.default_windows(network, 24, 64, 0, role) for role in ("calibration", "evaluation")
    )
    for samples in (calibration, evaluation):
        assert samples.values.shape == (24, 64) and samples.kinds.count("chats") == 3
        assert set(samples.kinds) == {"prose", "code", "manuals", "mathematics", "languages", "chats"}
    openings = [passage.opening for passage in broad_text.read_passages()]
    assert len(set(openings)) == len(openings)
    shipped = [{tuple(window) for window in samples.values[:20].tolist()} for samples in (calibration, evaluation)]
    assert len(shipped[0] | shipped[1]) == 40


def test_the_model_writes_what_the_passages_cannot_fill(llama):
    vocabulary = Vocabulary(Checkpoint(llama))
    samples = broad_text.broad_windows(
        vocabulary, "evaluation", 40, 4096, lambda count: torch.ones(count, 4096).numpy()
    )
    assert len(samples.values) == 40 and samples.kinds.count("chats") > 20


def test_only_a_chat_model_that_is_pruned_gets_short_questions(finished, llama, results):
    def roles(run):
        return [job.settings["role"] for job in run.graph.of("windows")]

    assert "questions" in roles(finished) and "questions" in finished.graph.of("prune")[0].needs
    assert "questions" not in roles(tiny.run_jobs(llama, results, "windows", sparsity="none", bits=8))


def test_the_kl_divergence_is_given_for_each_kind_of_text(llama, results):
    run = tiny.run_jobs(llama, results, evaluation_samples=18)
    quality = run.record("evaluate", "quality.json")
    kinds = json.loads((results / run.graph.of("evaluate")[0].needs["windows"] / "windows.json").read_text())["kinds"]
    whole = sum(quality["kl_by_kind"][kind] for kind in kinds) / len(kinds)
    assert len(quality["kl_by_kind"]) == 6 and quality["kl_divergence"] == pytest.approx(whole)
    assert f"code {quality['kl_by_kind']['code']:.3f}" in (run.folder("report") / "summary.txt").read_text()
    assert "KL divergence on code" in (run.folder("report") / "report.html").read_text()


def test_distillation_gets_the_broad_text_and_new_continuations_of_its_openings(llama):
    vocabulary = Vocabulary(Checkpoint(llama))
    windows = own_text.distillation_windows(Network(Checkpoint(llama)), 40, 64, 0, "distillation").values
    assert windows.shape == (40, 64)
    decoded = [vocabulary.tokenizer.decode(window) for window in windows.tolist()]
    passages = [passage for passage in broad_text.read_passages() if passage.role == "calibration"]
    shipped = "\n\n".join(passage.opening + passage.continuation for passage in passages)
    assert sum(text[8:24] in shipped for text in decoded[:20]) >= 18  # a window may join two kinds' passages
    continued = [text for text in decoded[20:] if any(text.startswith(one.opening[:8]) for one in passages)]
    assert len(continued) == 8 and not any(text in shipped for text in continued)


def windows_of(run, stage):
    return load_array(run.results / run.graph.of(stage)[0].needs["windows"] / "windows.part").tolist()


def test_a_user_s_text_is_joined_to_the_default_and_judged_on_windows_of_its_own(finished, llama, results, tmp_path):
    mine = tiny.make_text(tmp_path / "mine.txt")
    run = tiny.run_jobs(llama, results, calibration=f"self+{mine}")
    calibration, evaluation = windows_of(run, "prune"), windows_of(run, "evaluate")
    assert calibration[:8] == windows_of(finished, "prune") and evaluation[:2] == windows_of(finished, "evaluate")
    decode = Vocabulary(Checkpoint(llama)).tokenizer.decode
    own, held_out = (
        {decode(window[1:]).strip("\ufffd") for window in part} for part in (calibration[8:], evaluation[2:])
    )
    assert (len(own), len(held_out)) == (8, 2) and own.isdisjoint(held_out)
    assert all(text in mine.read_text() for text in own | held_out)
    assert "your text" in (run.folder("report") / "summary.txt").read_text()
    assert "self+mine.txt" in (run.folder("report") / "recipe.tsv").read_text()
    assert "questions" in run.graph.of("prune")[0].needs


@pytest.mark.parametrize("name", ["self+a b.txt", "SELF + a b.txt", "a b.txt+self"])
def test_a_joined_text_is_named_either_way_and_a_file_of_that_name_stays_a_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert without_default(name) == "a b.txt"
    (tmp_path / name).touch()
    assert without_default(name) == name


def test_the_probes_cannot_be_joined_to_calibration():
    with pytest.raises(TensorbitError, match="must stay out of calibration"):
        parse_recipes({"calibration": "self+mine.jsonl", "probes": "mine.jsonl"})
