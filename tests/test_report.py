"""The evaluation's figures, and the page and tables that show them."""

import hashlib
import json
import re
from html.parser import HTMLParser

import pandas as pd
import pytest
import tiny
import torch

from tensorbit.formats.arrays import load_array
from tensorbit.recipe import parse_recipes
from tensorbit.report.naming import recipe_name
from tensorbit.report.weights import Weights


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@torch.no_grad()
def test_the_figures_match_plain_transformers(finished, llama, cli, tmp_path):
    cli("export", finished.model, "--output", tmp_path)
    windows = torch.tensor(
        load_array(finished.results / finished.graph.of("evaluate")[0].needs["windows"] / "windows.part")
    )
    dense, pruned = (tiny.reference(folder)(windows, labels=windows) for folder in (llama, tmp_path))
    p, q = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (dense, pruned))
    table = pd.read_csv(finished.folder("report") / "quality.tsv", sep="\t", index_col="measure")
    # Both sides are fp32, summed in another order. KL is a small difference of such sums, so it gets more room.
    assert table.loc["Perplexity"].tolist() == pytest.approx([x.loss.exp().item() for x in (dense, pruned)], rel=1e-4)
    assert table["pruned"]["KL divergence (nats)"] == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), 1e-3
    )
    assert table["pruned"]["Top-1 agreement (%)"] == pytest.approx(100 * (p.mode == q.mode).float().mean().item())
    assert table["pruned"]["Size (MB)"] == finished.model.stat().st_size / 1e6
    assert list(finished.results.rglob("model.tbm")) == [finished.model]


def test_users_text_stays_text(tmp_path):
    prompt = '=1+1\t<script src="x">\n{{ 7*7 }}\x1b[2J'
    source, text = tiny.make_model(tmp_path / "<img src=x>"), tiny.make_text(tmp_path / "=SUM(A1).txt")
    run = tiny.run_jobs(
        source, tmp_path / "results", prompt=prompt, calibration=text, evaluation=text, ignore="*.v_proj"
    )
    page, tables = Page(run.folder("report") / "report.html"), run.folder("report")
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}
    digest = hashlib.sha256(text.read_bytes()).hexdigest()
    for words in (
        prompt,
        source.name,
        digest,
        "both use =SUM(A1).txt",
        "matches ignore: *.v_proj",
        "prune-1",
        "Iterative",
    ):
        assert words in page.text
    assert pd.read_csv(tables / "generated.tsv", sep="\t")["prompt"][0] == f"'{prompt}"
    assert pd.read_csv(tables / "texts.tsv", sep="\t")[["name", "tokens"]].values.tolist()[0] == ["'=SUM(A1).txt", 128]
    assert len(pd.read_csv(tables / "layers.tsv", sep="\t")) == 14
    summary = (tables / "summary.txt").read_text()
    assert "\x1b" not in summary and '<script src="x"> {{ 7*7 }}' in summary


@pytest.mark.parametrize(
    "typed",
    [
        "sparsity=2:4",
        "bits=4",
        "sparsity=none bits=4",
        "sparsity=none table_bits=8",
        "sparsity=6:8 keep_dense=0.25 strategy=BlockOBS",
        "method=magnitude",
        "max_size=0.3",
        "max_size=100MB sparsity=2:4",
        "max_size=0.3 bits=4",
        "max_size=0.3 table_bits=16",
        "max_size=0.3 sparsity=4:8 keep_dense=auto",
        "bits=auto max_kl=0.05 sparsity=none",
        "keep_dense=auto max_kl=0.1",
        "keep_dense=auto max_kl=0.1 sparsity=6:8 bits=8",
    ],
)
def test_a_recipe_is_named_as_it_was_typed(typed):
    (recipe,) = parse_recipes(dict(setting.split("=") for setting in typed.split()))
    assert recipe_name(recipe.compression()) == typed


@pytest.mark.slow
def test_a_goal_that_is_advised_gives_what_was_forecast_and_shows_its_choices(cli, tmp_path):
    source = tiny.make_model(
        tmp_path / "source", hidden_size=128, intermediate_size=192, head_dim=64, initializer_range=0.125
    )
    settings = {"calibration_samples": 32, "evaluation_samples": 8}
    pruned = tiny.run_jobs(source, tmp_path / "results", **settings)
    tries = (pruned.folder("report") / "summary.txt").read_text().splitlines()[-2:]
    assert re.fullmatch(r"try +max_size=[\d.]+: about .*B, KL roughly [\d.]+", tries[0])
    assert re.fullmatch(r"try +keep_dense=auto max_kl=[\d.]+: .* of the blocks' weights pruned", tries[1])

    forecast = pruned.record("report", "headline.json")["forecasts"][0]
    run = tiny.run_jobs(source, tmp_path / "results", max_size=forecast["goal"].split("=")[1], **settings)
    headline = run.record("report", "headline.json")
    assert (headline["recipe"], headline["sparsity"]) == (forecast["goal"], "none")
    assert headline["file_bytes"] == pytest.approx(forecast["size"], rel=0.03)  # a goal fills at least 97%
    assert 1 / 3 < headline["kl_divergence"] / forecast["kl"] < 3  # a rough forecast has no measurements

    report = run.folder("report")
    summary = (report / "summary.txt").read_text()
    page = Page(report / "report.html").text
    cli("export", run.model, "--output", tmp_path / "hf")
    card = (tmp_path / "hf/README.md").read_text()
    listing = cli("inspect", run.model).out.partition("provenance:")[0]
    widths = re.search(r"weights +(\d to \d bits, [\d.]+ on average)\n", summary)[1]
    for shown in (summary, page, card, listing):
        assert widths in shown and "pruned" not in shown.lower()
    assert "Predicted by the plan" in page and "model.embed_tokens.weight" in page

    tensors = json.loads(cli("inspect", run.model, "--json").out)["tensors"]
    formats = {tensor["name"]: tensor["number_format"] for tensor in tensors}
    for layer in pd.read_csv(report / "layers.tsv", sep="\t").itertuples():
        assert (layer.pattern, layer.number_format) == (
            "dense",
            formats[f"model.layers.{layer.block}.{layer.layer}.weight"],
        )
        assert layer.number_format in card and layer.number_format in listing


@pytest.mark.parametrize(("share", "words"), [(0.002, "under 1%"), (0.19, "19%"), (0.997, "over 99%"), (1, "100%")])
def test_a_few_layers_are_not_rounded_away(share, words):
    assert str(Weights([8], 8, ["2:4"], share, "all weights")) == f"8 bits; {words} of all weights pruned to 2:4"
