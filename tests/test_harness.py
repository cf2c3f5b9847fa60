"""lm-evaluation-harness gives the same through our runtime as through its own transformers back end."""

import json

import numpy as np
import pytest
import tiny
import transformers
import yaml
from served import KEY, serving_here

PROMPTS = ["the cat sat", "on a mat, ", "café", "a " * 200, "ran. the", "sat on"]  # one is longer than the context


@pytest.fixture
def tasks(finished, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    cli("export", finished.model, "--output", tmp_path / "hf")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"), tiny.reference(tmp_path / "hf")
    rows = []
    for index, prompt in enumerate(PROMPTS):
        ids = tokenizer(prompt[-200:], return_tensors="pt")
        said = tokenizer.decode(
            model.generate(**ids, do_sample=False, max_new_tokens=6)[0, -6:], skip_special_tokens=True
        )
        rows.append(
            {"text": prompt, "choices": ["cat", "a mat", "ran."], "gold": index % 3, "said": said * (index % 3)}
        )
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}}}
    common |= {"test_split": "test", "doc_to_text": "text"}
    for name, kind, metric, rest in (
        ("choose", "multiple_choice", "acc", {"doc_to_choice": "choices", "doc_to_target": "gold"}),
        ("write", "generate_until", "exact_match", {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}),
        ("read", "loglikelihood_rolling", "bits_per_byte", {"doc_to_target": "text"}),
    ):
        task = {"task": name, "output_type": kind, "metric_list": [{"metric": metric}], "doc_to_target": "said"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | task | rest))
    return tmp_path


@pytest.mark.slow
def test_it_agrees_with_the_harness_s_own_back_end(finished, tasks, cli, monkeypatch):
    import lm_eval

    from tensorbit.evaluate import harness
    from tensorbit.formats.container import Container
    from tensorbit.runtime.runner import Runner

    names = ["choose", "write", "read"]
    manager = harness.find_tasks(names, tasks)
    theirs, ours = (
        lm_eval.simple_evaluate(*model, tasks=names, task_manager=manager, device="cpu")
        for model in (
            ("hf", {"pretrained": str(tasks / "hf"), "dtype": "float32"}),
            [harness.Runtime(Runner(Container(finished.model)))],
        )
    )
    for name in names:
        for a, b in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            for x, y in zip(a["filtered_resps"], b["filtered_resps"], strict=True):
                if name == "write":
                    assert x == y
                else:
                    assert np.allclose(x, y, rtol=1e-4)  # both are fp32, summed in another order

    with serving_here(finished.model) as client:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        remote = {"model": "m", "base_url": f"{client.base_url}completions", "tokenizer": str(tasks / "hf")}
        served = lm_eval.simple_evaluate(
            "local-completions", remote | {"max_length": 256}, names[:2], task_manager=manager
        )
    for name in names[:2]:
        for a, b in zip(served["samples"][name], theirs["samples"][name], strict=True):
            if a["doc"]["text"] in PROMPTS[:3]:  # that back end keeps a token less of a prompt that is too long
                x, y = a["filtered_resps"], b["filtered_resps"]
                assert x == y if name == "write" else np.allclose(x, y, rtol=1e-4)

    printed = json.loads(cli("eval", finished.model, "--tasks", "choose,write", "--include-path", tasks, "--json").out)
    for name, metric in (("choose", "acc,none"), ("write", "exact_match,none")):
        assert printed["tasks"]["compressed"][name][metric] == theirs["results"][name][metric]
    assert 0 < theirs["results"]["write"]["exact_match,none"] < 1
    assert "no folder" in cli("eval", finished.model, "--tasks", "a", "--include-path", "nowhere", status=2).err
