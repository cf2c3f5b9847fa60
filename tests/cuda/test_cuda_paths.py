"""What runs only on a GPU or a cluster, with the hardware's part played on the CPU."""

import errno
import fcntl
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tensorbit
from tensorbit import machine
from tensorbit.compress import passes
from tensorbit.cuda import tensor_cores
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models import attention
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.runtime import cuda_graph
from tensorbit.runtime.engine import SequenceInput, replay
from tensorbit.runtime.generic import GenericEngine

SDPA = torch.nn.functional.scaled_dot_product_attention


def traced(step):
    """Like a CUDA graph, a trace repeats its operations on the same tensors, and none of the Python around them."""
    return make_fx(step)()


@pytest.mark.parametrize("capture, works", [(traced, True), (lambda step: lambda out=step(): out, False)])  # noqa: B008
@torch.no_grad()
def test_cuda_graph_of_the_token_step_or_the_plain_path(tmp_path, monkeypatch, capsys, capture, works):
    source = tiny.make_model(tmp_path, "mistral", sliding_window=64)
    engine, tokens = GenericEngine(Checkpoint(source), torch.device("cpu"), 1), list(range(40, 70))
    for part in range(OUTSIDE, 2):
        engine.network.load(part)  # with torch's products, which a trace can see
    engine.graphs, wanted = True, tiny.reference(source)(torch.tensor([tokens])).logits[0]
    monkeypatch.setattr(cuda_graph, "capture", capture)
    np.testing.assert_allclose(replay(engine, tokens[:5], tokens[5:]), wanted[4:], atol=1e-4)
    assert engine.graphs == works == ("cannot be a CUDA graph" not in capsys.readouterr().err)
    first = engine.cache(40)
    for part in (tokens[:5], tokens[5:6], tokens[6:9]):
        engine.step([SequenceInput(first, part)])
    assert bool(first.graph) == works
    second = engine.cache(40, first, count := first.reusable_prefix(7))
    np.testing.assert_allclose(engine.step([SequenceInput(second, tokens[count:])])[0][0], wanted[-1], atol=1e-4)


@pytest.mark.parametrize("fault", [None, "slow", "wrong", "unsupported"])
def test_cuda_tensor_cores_are_used_only_where_they_pay(monkeypatch, fault):
    weight, inputs, plain_calls = torch.randn(8, 64).bfloat16(), torch.randn(16, 64), []

    def plain(given):
        plain_calls.append(len(given))
        return given @ weight.float().T

    def convert(given):
        if fault == "unsupported":
            raise RuntimeError
        return -given if fault == "wrong" else given

    monkeypatch.setattr(tensor_cores, "convert", convert)
    monkeypatch.setattr(tensor_cores, "seconds", lambda product, _: (product is plain) != (fault == "slow"))
    choice = tensor_cores.Choice(plain, lambda: weight)
    torch.testing.assert_close(choice(inputs), plain(inputs), atol=0.3, rtol=0)
    plain_calls.clear()
    choice(inputs), choice(inputs[:1])
    assert plain_calls == ([16, 1] if fault else [1])


@pytest.mark.parametrize("name, window", [(attention.NARROW, 64), (attention.NARROW, 6), (attention.WIDE, 64)])
@torch.no_grad()
def test_cuda_attention_is_in_a_form_that_fused_kernels_take(tmp_path, monkeypatch, name, window):
    source, tokens, forms = tiny.make_model(tmp_path, "mistral", sliding_window=window), torch.arange(20)[None], set()
    wanted, network = tiny.reference(source)(tokens).logits, Network(Checkpoint(source))

    def spy(query, keys, values, mask, **options):
        forms.add((keys.dtype, mask is None, query.shape[1] > keys.shape[1]))
        return SDPA(query, keys, values, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    network.replace_attention(name)
    network.load_on_demand()
    narrow = name == attention.NARROW
    torch.testing.assert_close(network.model(tokens).logits, wanted, atol=0.03 if narrow else 1e-5, rtol=0)
    assert forms == {(torch.bfloat16 if narrow else torch.float32, window == 64, narrow and window == 64)}


def test_attention_runs_at_most_twice_for_each_stream_when_memory_is_short(llama, finished, tmp_path, monkeypatch):
    tiny.run_jobs(llama, tmp_path, "calibrate")
    calls = Counter()
    monkeypatch.setattr(passes, "MEMO_BYTES", 0)
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.update([len(a[0])]) or SDPA(*a, **k)
    )
    assert tiny.run_jobs(llama, tmp_path, "merge").model.read_bytes() == finished.model.read_bytes()
    assert calls[12] == 4 * 3  # of all eight windows and four of questions, in four blocks


@pytest.mark.parametrize(
    "line, files",
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "50000 100000",
                "pod/job/cpu.max": "max 100000",
                "pod/memory.max": "9000",
                "pod/memory.stat": "anon 1000\nfile 7000",
            },
        ),
        (
            "3:cpu,memory:/",
            {
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "8000",
            },
        ),
    ],
)
def test_cgroup_limits_hold(tmp_path, monkeypatch, line, files):
    for name, text in {"cgroup": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "cgroup")
    assert (machine.available_cores(), machine.free_memory()) == (1, 8000)


def test_a_file_system_without_locks_is_named(llama, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(tensorbit.TensorbitError, match="no file locks"):
        tiny.run_jobs(llama, tmp_path)
