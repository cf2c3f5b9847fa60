"""The evaluation's figures, and the page and tables that show them."""

import hashlib
from html.parser import HTMLParser

import pandas as pd
import pytest
import tiny
import torch

from tensorbit.formats.arrays import load_array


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
    windows = torch.tensor(load_array(finished.folder("windows", 1) / "windows.part"))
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
