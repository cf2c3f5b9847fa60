"""The verdict, the gates, and `tensorbit eval`."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from test_report import Page

from tensorbit import TensorbitError
from tensorbit.cli.common import print_json
from tensorbit.cli.judge import Outcome
from tensorbit.data.probes import load_probes
from tensorbit.evaluate.advice import advice, forecasts
from tensorbit.evaluate.answers import ask
from tensorbit.evaluate.results import Answer, Answers, Headline, Quality
from tensorbit.evaluate.verdict import Assessment
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.network import Network
from tensorbit.planning.forecast import Forecast
from tensorbit.provenance import Compression
from tensorbit.report.summary import assessment_lines
from tensorbit.report.sweep import SweepRow, sweep_summary, with_pick

MAGNITUDE = Compression(sparsity="2:4", ignore=[], keep_dense=0, method="magnitude")


def answers(right=range(20), ended=20, looping=0):
    questions = [Answer(prompt="?", answers=["yes"], text="yes" if i in right else "", ended=True) for i in range(40)]
    turns = [
        Answer(prompt="!", answers=[], text="so on " * 9 if i < looping else "", ended=i < ended) for i in range(20)
    ]
    return Answers(answers=questions + turns, chat=True)


@pytest.mark.parametrize(
    "kl, compressed, verdict, reason",
    [
        (0.1, answers(range(2, 20)), "close", "keeps 90%"),
        (0.1, answers(range(10, 40)), "degraded", "keeps 50%"),  # answers that it gains make up for none
        (0.1, answers(range(2)), "damaged", "keeps 10%"),
        (0.1, answers(ended=4), "damaged", "ends 4 turns"),
        (0.1, answers(looping=13), "damaged", "loops on 13 of 20"),
        (0.7, Answers(skipped="too large"), "degraded", "KL divergence of 0.700"),
        (float("nan"), answers(), "damaged", "KL divergence of nan"),
    ],
)
def test_the_worst_sign_decides(kl, compressed, verdict, reason):
    quality = Quality(kl_divergence=kl, top1_agreement=1)
    assessment = Assessment(quality, answers(), compressed, MAGNITUDE)
    assert re.match(f"verdict +{verdict}: .*{reason}", next(assessment_lines(assessment)))
    assert assessment.passes == (verdict != "damaged")
    if verdict == "close":
        assert advice(assessment) == []
    else:
        assert advice(assessment)[0].startswith("method=ehap")


def chat_model(kl, lost, looping):
    """The counts are those of SmolLM2-135M-Instruct, which gets 143 right, ends 23 turns and loops once."""

    def answered(right, loops):
        questions = [Answer(prompt="?", answers=["a"], text="a" if i < right else "", ended=True) for i in range(200)]
        turns = [Answer(prompt="!", answers=[], text="!" * 99 if i < loops else "", ended=i >= 17) for i in range(40)]
        return Answers(answers=questions + turns, chat=True)

    quality = Quality(kl_divergence=kl, kl_error=kl / 20, top1_agreement=1, dense_perplexity=3, pruned_perplexity=4)
    return Assessment(quality, answered(143, 1), answered(143 - lost, looping), None)


@pytest.mark.parametrize(
    "kl, lost, looping, verdict, border",
    [
        (0.05, 17, 4, "close", None),  # dense 4 bits
        (0.05, 17, 9, "close", "degraded"),  # the same, with another draw of the calibration text
        (0.07, 26, 5, "close", "degraded"),  # 6:8
        (0.078, 20, 4, "close", None),  # keep_dense=0.72 bits=8
        (0.5, 89, 10, "degraded", None),  # 2:4
        (0.29, 17, 4, "degraded", "close"),
        (5.13, 143, 7, "damaged", None),  # method=magnitude
    ],
)
def test_a_sign_counts_only_beyond_its_noise(kl, lost, looping, verdict, border):
    assessment = chat_model(kl, lost, looping)
    summary = "\n".join(assessment_lines(assessment))
    assert (assessment.verdict, assessment.border) == (verdict, border)
    assert "±" in summary and (f"on the border of {border}" in summary) == bool(border)


def test_the_summary_says_what_could_not_count():
    right = Answers(answers=[Answer(prompt="?", answers=["a"], text="a", ended=True)] * 9)
    wrong = Answers(answers=[answer.replace(text="b") for answer in right.answers])
    quality = Quality(kl_divergence=0.01, top1_agreement=1, judged_by="streamed")
    summary = "\n".join(assessment_lines(Assessment(quality, right, wrong, None)))
    assert "too few to count" in summary and "loses 9 of them" in summary and "not by the runtime" in summary


@pytest.mark.parametrize("target, advises_pruning", [("tensorbit", True), ("gguf", False)])
def test_pruning_is_advised_only_where_it_gains_something(target, advises_pruning):
    recipe = Compression(sparsity="2:4", ignore=[], keep_dense=0, method="ehap", target=target)
    smaller, sparser = (Forecast(goal=goal, size=1000, kl=0.01, rough=False) for goal in ("max_size", "keep_dense"))
    forecaster = SimpleNamespace(recipe=recipe, smallest_under=lambda _: smaller, sparsest_under=lambda _: sparser)
    assert forecasts(chat_model(0.9, 0, 0), forecaster) == ([smaller, sparser] if advises_pruning else [smaller])


def test_json_has_no_nan(capsys):
    print_json(Outcome(chat_model(math.nan, 0, 0)).as_json())
    printed = capsys.readouterr().out
    assert ["KL divergence (nats)", 0, None] in json.loads(printed)["measures"]


def sweep(*recipes, gated=False):
    """Each recipe is its name, size, verdict and KL divergence. Returns the summary's lines below the table."""
    rows = []
    for name, size, verdict, kl in recipes:
        forecast = Forecast(goal=f"max_size={size + 0.1:g}", size=1000, kl=kl / 3, rough=False)
        headline = Headline(
            **{"recipe": name, "sparsity": "2:4", "strategy": "", "size_ratio": size, "top1_agreement": 1},
            **{"kl_divergence": kl, "verdict": verdict, "gated": gated, "passes": kl < 1, "forecasts": [forecast]},
        )
        rows.append(SweepRow(headline, "folder"))
    return [" ".join(line.split()) for line in sweep_summary(with_pick(rows)).splitlines()[len(rows) + 1 :]]


def test_a_sweep_picks_the_best_verdict_and_advises_from_what_it_measured():
    poor = [("a", 0.1, "damaged", 2), ("b", 0.2, "degraded", 0.6), ("c", 0.3, "degraded", 0.3)]
    good = [("d", 0.5, "close", 0.05), ("e", 0.6, "close", 0.01)]
    assert sweep(*poor, *good) == ["pick d in folder: the smallest that is close"]
    assert sweep(*poor, *good, gated=True) == ["pick b in folder: the smallest that passes"]
    assert sweep(*poor) == [
        "pick b in folder: the smallest that is degraded, since none is close",
        "try max_size=0.4: about 1.0 kB, KL about 0.1",
    ]
    assert sweep(poor[0])[0] == "pick none, since all are damaged"


def test_a_divergence_that_is_not_finite_survives_its_file(tmp_path):
    Quality(kl_divergence=math.nan, top1_agreement=0).write(tmp_path / "quality.json")
    assert json.loads((tmp_path / "quality.json").read_text()).keys() == {"kl_divergence", "top1_agreement"}
    assert math.isnan(Quality.read(tmp_path / "quality.json").kl_divergence)


@pytest.fixture
def probes(llama, tmp_path):
    """Questions whose right answer is whatever the dense model says."""
    dense = ask(Network(Checkpoint(llama)), load_probes("shipped")[:200:10], "test").answers
    rows = [{"prompt": answer.prompt, "answers": [answer.text]} for answer in dense] + [{"prompt": "=<script>"}]
    (tmp_path / "probes.json").write_text(json.dumps(rows))
    return tmp_path / "probes.json"


@pytest.mark.slow
def test_a_run_and_eval_agree_and_gates_rerun_only_the_report(llama, results, probes, cli, tmp_path, capsys):
    run = tiny.run_jobs(llama, results, probes=probes)
    printed = capsys.readouterr().out.strip()
    verdict = re.match(r"verdict +(degraded|damaged): .*right answers", printed)
    assert run.ran == ["answer", "answer", "report"] and verdict
    page, table = (
        Page(run.folder("report") / "report.html"),
        pd.read_csv(run.folder("report") / "answers.tsv", sep="\t"),
    )
    assert "=<script>" in page.text and "script" not in page.tags and table["prompt"].iloc[-1] == "'=<script>"
    assert (
        page.text.index(f"Verdict: {verdict[1]}")
        < page.text.index("Most likely to help")
        < page.text.index("Perplexity")
    )

    flags = "--against", llama, "--probes", probes, "--samples", 2, "--sequence-length", 16
    evidence, _, suggestions = cli("eval", run.model, *flags).out.partition("\ntry ")
    assert printed.startswith(evidence) and "bits=auto max_kl=" in suggestions
    cli("export", run.model, "--output", tmp_path / "hf")
    packed, folder, same = (
        json.loads(cli("eval", x, *flags, "--json").out) for x in (run.model, tmp_path / "hf", llama)
    )
    assert packed["answers"] == folder["answers"] and packed["kl_divergence"] == folder["kl_divergence"] > 0
    assert (same["verdict"], same["kl_divergence"], same["probes"]["kept"]) == ("close", 0, 1)
    assert "min_kept is 0.9" in cli("eval", run.model, *flags, "--min-kept", "90%", status=1).err

    for gate in ({"max_kl": 0.001}, {"max_kl": 0.001}, {"min_kept": "90%"}):  # also with nothing left to do
        with pytest.raises(TensorbitError, match=f"misses a gate: {next(iter(gate))} is .*All files are kept"):
            tiny.run_jobs(llama, results, probes=probes, **gate)
    assert tiny.run_jobs(llama, results, "merge", probes=probes, min_kept=0.9).ran == []
    assert tiny.run_jobs(llama, results, probes=probes, max_kl=9).ran == ["report"]


@pytest.mark.slow
def test_a_sweep_marks_the_smallest_model_that_passes(llama, results):
    def table(**gate):
        run = tiny.run_jobs(llama, results, sparsity=["6:8", "2:4", "1:4"], **gate)
        assert {"svg", "circle"} <= Page(run.folder("compare") / "comparison.html").tags
        return pd.read_csv(run.folder("compare") / "comparison.tsv", sep="\t", index_col="sparsity")

    gated = table(max_kl=table()["kl_divergence"]["2:4"] * 1.01)
    assert gated["passes"].tolist() == [True, True, False] and gated["pick"].dropna().index.tolist() == ["2:4"]
    with pytest.raises(TensorbitError, match="Every recipe misses a gate"):
        table(max_kl=0)


def test_eval_with_a_text_and_with_bad_input(finished, llama, text, cli, tmp_path):
    command = "eval", finished.model, "--probes", "none", "--against"
    assert "perplexity" in cli(*command, llama, "--text", text, "--samples", 2).out
    other = shutil.copytree(llama, tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("</s>", "<end>"))
    for rest, message in (
        ([other], "different tokens"),
        (["./nothing"], "no file or folder"),
        ([llama, "--text", "nothing"], "Check --text"),
        ([llama, "--text", tmp_path / "other"], "and no text"),
        ([llama, "--sequence-length", 999], "256 positions"),
    ):
        assert message in json.loads(cli(*command, *rest, "--json", status=2).out)["error"]
    assert "--against" in cli("eval", finished.model, status=2).err
