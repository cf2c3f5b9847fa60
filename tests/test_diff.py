"""`tensorbit diff`."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file

from tensorbit.formats import diff


@pytest.fixture
def compare(cli, tmp_path):
    def run(a, b, *flags, status):
        files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
        save_file(a, files[0])
        save_file(b, files[1])
        answer = json.loads(cli("diff", *files, *flags, "--json", status=status).out)
        return {row["name"]: row for row in answer["tensors"]}, cli("diff", *files, *flags, status=status).out

    return run


def test_every_kind_of_difference_is_reported(compare, monkeypatch):
    monkeypatch.setattr(diff, "CHUNK", 8)
    ones, changed = torch.ones(5, 4), torch.ones(5, 4)
    changed[3, 1], changed[4, 2] = 0, 4
    nan = torch.tensor([1, torch.nan])
    a = {"only": ones.clone(), "shape": ones.clone(), "type": ones.clone(), "values": ones, "nan": nan}
    b = {"extra": ones.clone(), "shape": torch.ones(4, 5), "type": ones.half(), "values": changed, "nan": nan}
    rows, text = compare(a, b, status=1)
    assert (rows["only"]["missing_from"], rows["extra"]["missing_from"]) == ("B", "A")
    assert rows["shape"]["shapes"] == [[5, 4], [4, 5]] and not rows["shape"]["same"]
    assert rows["type"]["dtypes"] == ["fp32", "fp16"] and rows["type"]["same"]
    assert [rows["values"][key] for key in ("first_index", "largest_error", "mask_agreement")] == [[3, 1], 3, 0.95]
    assert rows["nan"]["not_a_number"] == 1 and not rows["nan"]["same"]
    assert "first at [3, 1]" in text and "5 of 6 tensors differ" in text


def test_tolerance(compare):
    for change, flags, status in ((9e-5, [], 0), (2e-4, [], 1), (2e-4, ["--atol", "1e-3"], 0)):
        rows, _ = compare({"w": torch.zeros(3)}, {"w": torch.full((3,), change)}, *flags, status=status)
        assert rows["w"]["largest_error"] == pytest.approx(change)


@pytest.mark.slow
def test_all_formats_of_one_model_are_the_same(finished, llama, cli, tmp_path):
    cli("export", finished.model, "--output", tmp_path / "hf")
    cli("export", finished.model, "--format", "tb01", "--output", tmp_path / "old.tbm")
    for other in ("hf", "hf/model.safetensors", "old.tbm"):
        assert "0 of 38 tensors differ" in cli("diff", finished.model, tmp_path / other, "--atol", 0).out
    assert "28 of 38 tensors differ" in cli("diff", llama, finished.model, status=1).out


def test_names_beyond_the_locale_are_escaped(tmp_path):
    save_file({"北": torch.zeros(1)}, tmp_path / "a.safetensors")
    done = tiny.call([tiny.BIN / "tensorbit", "inspect", "a.safetensors"], tmp_path, PYTHONIOENCODING="ascii")
    assert done.stdout.startswith("\\u5317")


def test_trouble_exits_with_2(finished, cli, tmp_path):
    assert "There is no file" in cli("diff", finished.model, tmp_path / "absent", status=2).err
    assert "Did you mean --atol?" in cli("diff", "a", "b", "--atoll", 1, status=2).err
