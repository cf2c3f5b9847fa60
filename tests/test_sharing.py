"""Model cards, `push` and hf://, on the loopback Hub."""

import json
import shutil

import pytest
import tiny
from huggingface_hub import ModelCard

import tensorbit

LICENCE_FILES = {
    "README.md": "---\nlicense: apache-2.0\nlanguage: [en, no, on]\n---\nOurs.",
    "LICENSE": "Terms.",
    "processor_config.json": "{}",
}


@pytest.mark.slow
def test_an_export_has_a_card_and_keeps_the_source_s_licence(hub, cli, tmp_path):
    for name, text in LICENCE_FILES.items():
        (hub.folder / name).write_text(text)
    run = tiny.run_jobs("org/tiny", tmp_path / "results", method="magnitude")
    cli("export", run.model, "--output", out := tmp_path / "hf")
    card, headline = ModelCard.load(out / "README.md"), run.record("report", "headline.json")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "org/tiny")
    assert card.data.language == ["en", "no", "on"]
    assert all(x in card.text for x in (f"**{headline['verdict']}**", f"{headline['kl_divergence']:.4g}", "magnitude"))
    assert [(out / x).read_text() for x in ("SOURCE_CARD.md", "LICENSE", "processor_config.json")] == [
        *LICENCE_FILES.values()
    ]


def test_a_card_claims_only_what_was_measured(finished, llama, cli, tmp_path):
    lone = shutil.copy(finished.model, tmp_path)
    assert "no quality" in cli("export", lone, "--output", tmp_path / "a").err
    assert "Not measured" in (tmp_path / "a/README.md").read_text()
    found = cli("eval", lone, "--against", llama, "--json", "--probes=none", "--samples=1", "--sequence-length=8").out
    (saved := tmp_path / "eval.json").write_text(found.replace("Perplexity", "<b>|`x"))
    cli("export", lone, "--output", tmp_path / "b", "--evaluation", saved)
    text = (tmp_path / "b/README.md").read_text()
    assert f"{json.loads(found)['kl_divergence']:.4g}" in text and "<b>" not in text and "\\|`x ``" in text
    assert "no verdict" in cli("export", lone, "--output", tmp_path / "c", "--evaluation", lone, status=1).err


def test_push_and_run_from_the_hub(hub, finished, cli, monkeypatch):
    command = "push", finished.model, "org/tiny"
    assert "HF_TOKEN" in cli(*command, "--force", status=1).err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert "--force" in cli(*command, status=1).err
    with pytest.raises(tensorbit.TensorbitError, match=r"holds no model\.tbm"):
        tensorbit.load("hf://org/tiny")
    for file in hub.folder.iterdir():
        file.unlink()
    printed = cli(*command)
    assert hub.private is True and "private" in printed.out and hub.token not in str(printed)
    assert (hub.folder / "model.tbm").read_bytes() == finished.model.read_bytes()
    assert "hf://org/tiny" in ModelCard.load(hub.folder / "README.md").text
    hub.private = False
    assert "--public" in cli(*command, status=1).err
    assert "public" in cli(*command, "--public").out

    wanted = tensorbit.load(finished.model).generate("a", 9, seed=1)
    assert cli("tb-run", "--model=hf://org/tiny", "--prompt=a", "--seed=1", "--max-tokens=9").out == f"{wanted}\n"
    assert "hf://OWNER/NAME" in cli("tb-run", "--model", "hf://org", status=1).err
    hub.close()
    assert tensorbit.load("hf://org/tiny").generate("a", 9, seed=1) == wanted


def test_the_hub_s_reason_for_a_refusal_is_shown(hub, finished, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.card_fault = f'"language[1]" must be a string. See {hub.url}/signed?key=secret'
    printed = cli("push", finished.model, "org/tiny", "--force", status=1).err
    assert '"language[1]" must be a string' in printed and "secret" not in printed
