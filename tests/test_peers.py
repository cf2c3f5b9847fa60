"""A publisher's sweep: judged beside llama.cpp's files, and then exported and pushed."""

import json
import os
import re
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import gguf
import llama_tools
import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from test_report import Page

from tensorbit import TensorbitError
from tensorbit.evaluate.results import Contender, Stretch
from tensorbit.evaluate.standing import mean_of, statements
from tensorbit.export.gguf.tags import size_tags
from tensorbit.export.gguf.writer import write_file
from tensorbit.formats.arrays import load_array
from tensorbit.formats.checkpoint import Checkpoint

pytestmark = pytest.mark.slow
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
THEIRS = "<b>`the|irs.gguf"


@pytest.fixture(scope="module")
def sweep(llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    source = llama_tools.make_source(folder / "tiny", "smollm", **WIDE)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "generation_config.json").write_text('{"temperature": 0.25, "top_k": 7, "eos_token_id": 2}')
    write_file(Checkpoint(source), folder / "bf16.gguf")
    llama_cpp("llama-quantize", folder / "bf16.gguf", folder / THEIRS, "Q8_0", 1)
    (folder / "probes.tsv").write_text("prompt\tanswers\nWho?\tthe|a\nWhat?\te\n")
    settings = {
        "target": "gguf",
        "max_size": "3.8bpw,5.5bpw",
        "compare_with": f"q4_k_m,{folder / THEIRS}",
        "probes": folder / "probes.tsv",
        "evaluation_samples": 8,
        "sequence_length": 96,
    }

    def run(results=folder / "results", **changes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(llama_tools.programs()), prepend=os.pathsep)
            return tiny.run_jobs(source, results, **settings | changes)

    first = run()
    headlines = [json.loads((first.folder("report", index) / "headline.json").read_text()) for index in range(2)]
    files = [first.results / outcome.model / "model.gguf" for outcome in first.graph.outcomes]
    return SimpleNamespace(source=source, run=run, first=first, headlines=headlines, files=files, folder=folder)


def test_a_size_in_bits_a_weight(sweep):
    weights = sum(weight.numel() for weight in tiny.reference(sweep.source).parameters())
    for file, bits in zip(sweep.files, (3.8, 5.5), strict=True):
        assert 0.97 * bits <= 8 * file.stat().st_size / weights <= bits


@torch.no_grad()
def test_every_file_is_judged_from_its_bytes_on_the_same_text(sweep):
    """transformers reads each file itself. It does not round the inputs, which adds a little."""
    run = sweep.first
    windows = torch.tensor(load_array(run.results / run.graph.of("baseline")[0].needs["windows"] / "windows.part"))
    dense = torch.distributions.Categorical(logits=tiny.reference(sweep.source)(windows).logits[:, 1:-1])
    ours, made, _ = sweep.headlines[0]["contenders"]
    for contender, file in ((ours, sweep.files[0]), (made, run.folder("peer_quantize") / "Q4_K_M.gguf")):
        model = tiny.reference(sweep.source)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
        stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(file).tensors}
        for name, weight in model.named_parameters():
            values = torch.tensor(stored[names.get_name(name, (".weight", ".bias"))])
            if re.search("[qk]_proj", name):
                values = values.unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2)
            weight.copy_(values)
        found = torch.distributions.Categorical(logits=model(windows).logits[:, 1:-1])
        wanted = torch.distributions.kl_divergence(dense, found).mean().item()
        assert contender["kl_divergence"] == pytest.approx(wanted, rel=0.05)
        assert contender["file_bytes"] == file.stat().st_size


def test_a_made_peer_has_an_importance_matrix_from_the_statistics(sweep):
    fields = gguf.GGUFReader(sweep.first.folder("peer_quantize") / "Q4_K_M.gguf").fields
    assert fields["quantize.imatrix.entries_count"].contents() == 14
    assert fields["quantize.imatrix.file"].contents() == "importance.gguf"  # and no path of this machine


def test_the_pages_have_one_table_and_one_plot(sweep):
    for page in (sweep.first.folder("report") / "report.html", sweep.first.folder("compare") / "comparison.html"):
        assert page.read_text().count("<svg") == 1 and "<b>`the" not in page.read_text()
        text = Page(page).text
        assert all(words in text for words in (THEIRS, "Q4_K_M", "prose", "code", "±"))
        assert re.search(rf"against {re.escape(THEIRS)}: ours is \d+% smaller, and loses", text)


def test_a_further_peer_reruns_little_and_cleaning_reruns_nothing(sweep, hub, cli, tmp_path):
    results = shutil.copytree(sweep.first.results, tmp_path / "results")
    cli("clean", "--downloads", "--results", results)
    assert not list(results.glob("*/peer*/*.gguf")) and sweep.run(results).ran == []
    assert set(sweep.run(results, max_kl=9).ran) == {"report", "compare"}
    shutil.copy(sweep.folder / THEIRS, hub.folder / "x.gguf")
    run = sweep.run(results, compare_with="hf://org/tiny/x.gguf")
    assert set(run.ran) == {"check", "peer", "peer_evaluate", "answer", "report", "compare"}
    fetched = run.record("report", "headline.json")["contenders"][1]
    assert fetched == sweep.headlines[0]["contenders"][2] | {"name": "org/tiny/x.gguf"}


def test_a_wrong_peer_is_refused_before_the_costly_work(sweep, tmp_path, monkeypatch):
    for name, changes in (("twin", {"seed": 1}), ("deeper", {"num_hidden_layers": 3})):
        other = llama_tools.make_source(tmp_path / name, "smollm", **WIDE | changes)
        write_file(Checkpoint(other), tmp_path / f"{name}.gguf")
    for peer, cause, flags in (
        (tmp_path / "twin.gguf", "twin.gguf is a file of another model", []),
        (tmp_path / "deeper.gguf", "it has 3 blocks", ["-n"]),
        ("Q4_K_X", "has no type Q4_K_X. Did you mean Q4_K", ["-n"]),
        ("mine.gguf", "there is no file", ["-n"]),
    ):
        with pytest.raises(TensorbitError, match=cause):
            sweep.run(tmp_path / "results", compare_with=peer, flags=flags)
    assert not list((tmp_path / "results").rglob("*.part"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TensorbitError, match="llama-quantize, which is not on the PATH"):
        tiny.run_jobs(sweep.source, tmp_path / "results", compare_with="Q4_K_M")


def test_a_wrong_size_is_refused_before_a_new_peer_is_read(sweep):
    """All that the peer needs is finished, so only the checks can hold it back."""
    peers = set(sweep.first.results.glob("*/peer*"))
    with pytest.raises(TensorbitError, match="cannot get so small"):
        sweep.run(max_size="3.8bpw,1bpw", compare_with=sweep.folder / "bf16.gguf")
    assert set(sweep.first.results.glob("*/peer*")) == peers


def test_a_sweep_is_exported_and_pushed(sweep, hub, cli, llama_cpp, tmp_path, monkeypatch):
    cli("export", sweep.first.folder("compare"), "--output", out := tmp_path / "out")
    files = sorted(out.glob("*.gguf"))
    assert [file.name for file in files] == ["tiny-Q3_K_S.gguf", "tiny-Q5_K_S.gguf"]
    assert [file.read_bytes() for file in files] == [file.read_bytes() for file in sweep.files]
    fields = {key: field.contents() for key, field in gguf.GGUFReader(files[0]).fields.items()}
    assert (fields["general.license"], fields["general.sampling.temp"]) == ("mit", 0.25)
    assert "PARAMETER top_k 7\n" in (out / "tiny-Q3_K_S.Modelfile").read_text()
    assert json.loads((out / "params").read_text()).items() >= {"temperature": 0.25, "top_k": 7}.items()
    assert len(ElementTree.parse(out / "comparison.svg").findall("{*}g[1]/{*}circle")) == 4

    monkeypatch.setenv("HF_TOKEN", hub.token)
    for file in hub.folder.iterdir():
        file.unlink()
    for _ in range(2):  # it knows its own repository again
        cli("push", sweep.first.folder("compare") / "comparison.tsv", "org/tiny")
    assert {file.name for file in hub.folder.iterdir()} == {file.name for file in out.iterdir()}
    card = ModelCard.load(hub.folder / "README.md")
    assert card.data.license == "mit" and "<b>" not in card.text and "](comparison.svg)" in card.text
    for command in ("llama-cli -hf org/tiny:Q3_K_S\n", "ollama run hf.co/org/tiny:Q5_K_S\n"):
        assert command in card.text
    assert f"{sweep.headlines[1]['kl_divergence']:.4g}" in card.text and "smaller, and loses" in card.text
    for tag, file in zip(("Q3_K_S", "Q5_K_S"), files, strict=True):
        cache = tmp_path / tag
        command = [
            llama_tools.programs() / "llama-completion",
            "-hf",
            f"org/tiny:{tag}",
            "-no-cnv",
            "-p",
            "The",
            "-n",
            0,
            "-t",
            1,
        ]
        tiny.call(command, tmp_path, MODEL_ENDPOINT=hub.url, HF_ENDPOINT=hub.url, LLAMA_CACHE=str(cache))
        assert [fetched.read_bytes() for fetched in cache.rglob("*.gguf")] == [file.read_bytes()]

    cli("export", *sweep.files, "--format=tensorbit", "--output", tmp_path / "packed")
    assert len(list((tmp_path / "packed").glob("tiny-*bpw.tbm"))) == 2
    assert "One file cannot hold 2" in cli("export", *sweep.files, "--output", tmp_path / "a.gguf", status=1).err


def test_list_shows_the_exported_file_and_a_missed_gate(sweep, cli, capsys, tmp_path):
    results = shutil.copytree(sweep.first.results, tmp_path / "results")
    with pytest.raises(TensorbitError, match="Every recipe misses a gate"):
        sweep.run(results, max_kl=1e-9)
    assert cli("list", "--results", results).out.count(", misses max_kl") == 2
    run, _ = json.loads(cli("list", "--results", results, "--json").out)["runs"]
    assert run["path"].endswith("/model.gguf") and run["file_bytes"] == sweep.files[0].stat().st_size
    assert cli("clean", run["path"], "--results", results).out.startswith(f"Removed {run['id']}")


def test_tags_are_distinct_and_in_order():
    def file(*names):
        return {f"blk.{index}.w": (gguf.GGMLQuantizationType[name], 256) for index, name in enumerate(names)}

    close = [file("Q4_K", "Q4_K", "IQ4_XS"), file("Q4_K"), file("Q4_K", "Q4_K", "Q5_K")]
    assert size_tags([*close, file("IQ4_NL"), file("Q8_0")]) == ["Q3_K_L", "Q4_K_S", "Q4_K_M", "IQ4_NL", "Q8_0"]
    with pytest.raises(TensorbitError, match="There are tags for 11 files"):
        size_tags([file("Q4_K")] * 12)


def test_the_standing_says_where_ours_loses():
    def contender(name, megabytes, prose, code, kept=0.9):
        wobble = np.random.default_rng(0).uniform(0.9, 1.1, 8)
        kls = {"prose": prose, "code": code}
        stretches = [Stretch(kind, 64, kl * factor) for kind, kl in kls.items() for factor in wobble]
        kl, error = mean_of(stretches)
        assert error == pytest.approx(np.std([one.kl_divergence for one in stretches], ddof=1) / 4)
        sizes = {"file_bytes": megabytes * 10**6, "bits_per_weight": 4}
        scores = {"kl_divergence": kl, "kl_error": error, "stretches": stretches, "kept": kept, "verdict": "close"}
        return Contender(name=name, is_ours=name.islower(), judged_on="", **sizes, **scores)

    ours = [contender("small", 100, 0.4, 0.4), contender("large", 200, 0.1, 0.1)]
    peers = [contender("SAME", 200, 0.3, 0.05, kept=0.95), contender("BETWEEN", 150, 0.4, 0.4)]
    same, between = statements([*ours, *peers])
    assert same.text.startswith("ours has the same size, and has 43% less KL divergence. Ours loses on code (")
    assert same.text.endswith("and on right answers kept (90.0% against 95.0%).") and same.loses
    assert between.text.endswith("our two nearest files has 50% less KL divergence.") and not between.loses
    beaten = statements([*ours, contender("BEST", 90, 0.05, 0.05)])
    assert [(one.ours, one.text.split(", with")[0]) for one in beaten] == [
        ("small", "ours is 11% larger, and loses"),
        ("large", "ours is 122% larger, and loses"),
    ]
