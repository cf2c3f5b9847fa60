"""No tensor is left on the wrong device.

A tensor subclass plays the GPU: it reports another device, computes with real values, and refuses any
operation that mixes it with a host tensor, as CUDA does. Unlike meta tensors, it lets whole stages run.
"""

from dataclasses import is_dataclass

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensorbit import devices, kernels
from tensorbit.compress.rearrange import value_heads
from tensorbit.cpu import sparsity
from tensorbit.models.streaming import Streamer
from tensorbit.runtime import runner

FAR = torch.device("privateuseone", 0)
aten = torch.ops.aten
CROSSING = (aten.copy_.default, aten._to_copy.default, aten.index.Tensor, aten.index_put_.default)


class Far(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=FAR, **layout)
        tensor.values_here = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def tolist(self):
        return self.values_here.tolist()


def dispatch(func, args, kwargs):
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    far = any(isinstance(item, Far) for item in tensors)
    if far and func not in CROSSING and any(not isinstance(item, Far) and item.ndim for item in tensors):
        raise AssertionError(f"{func} mixes host and device tensors")
    if (device := kwargs.get("device")) is not None:
        far = device.type == FAR.type
    local = {**kwargs, "device": torch.device("cpu")} if far and device is not None else kwargs
    inner_args, inner_kwargs = tree_map(lambda x: x.values_here if isinstance(x, Far) else x, (args, local))
    result = func(*inner_args, **inner_kwargs)
    if func is aten.copy_.default:
        return args[0]
    if not far:
        return result
    wrapped = tree_map(lambda x: Far(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped)


class Placement(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def run_stages(tmp_path, strategy, bits, states_on_host):
    launched = set()

    def run_kernel(name, *arguments):
        tensors = [item for item in arguments if isinstance(item, torch.Tensor)]
        assert all(isinstance(item, Far) and item.is_contiguous() for item in tensors), f"{name} ran on the host"
        launched.update([name] if tensors else [])
        with torch.utils._python_dispatch._disable_current_modes():
            getattr(sparsity, name)(*(x.values_here.numpy() if isinstance(x, Far) else x for x in arguments))

    def round_chunk(chunk, grid, threads, real=kernels.round_chunk):
        assert all(isinstance(array, Far) and array.is_contiguous() for array in chunk), "round_chunk ran on the host"
        launched.add("round_chunk")
        with torch.utils._python_dispatch._disable_current_modes():
            real(tree_map_only(Far, lambda x: x.values_here, chunk), grid)

    def on_either_device(product):
        """The runtime's products, for which the CPU's kernels stand in. Its speed is taken on the host."""

        def multiply(inputs, *arguments, **options):
            matrix = options.pop("packed", None) or arguments[0]
            arguments = arguments[1:]
            assert isinstance(inputs, Far) == isinstance(matrix.values, Far)
            if not isinstance(inputs, Far):
                return product(inputs, matrix, *arguments, **options)
            launched.add("multiply")
            with torch.utils._python_dispatch._disable_current_modes():
                fields = vars(matrix) if is_dataclass(matrix) else matrix._asdict()
                here = type(matrix)(**tree_map_only(Far, lambda x: x.values_here.numpy(), fields))
                return Far(product(inputs.values_here, here, *arguments, **options))

        return multiply

    source = tiny.make_model(tmp_path / "source", chat=bits < 16, num_hidden_layers=1 if bits < 16 else 2)
    with pytest.MonkeyPatch.context() as patch, Placement():
        patch.setattr(kernels, "_run", run_kernel)
        patch.setattr(kernels, "round_chunk", round_chunk)
        patch.setattr(devices.Backend, "torch", lambda _: FAR)
        patch.setattr(runner, "choose_device", lambda name: devices.Backend("cpu" if name == "cpu" else "cuda", ""))
        for name in ("multiply", "multiply_integers"):
            patch.setattr(kernels, name, on_either_device(getattr(kernels, name)))
        for name in ("tensor", "as_tensor"):  # these bypass the dispatch mode
            make = getattr(torch, name)
            patch.setattr(torch, name, lambda *a, device=None, make=make, **k: make(*a, **k).to(device))
        if states_on_host:
            patch.setattr(Streamer, "empty_states", lambda self: torch.empty(len(self.inputs), *self.shape))
        patch.setattr(value_heads, "STEPS", 2)
        settings = {"strategy": strategy, "keep_dense": 0.1, "bits": bits, "rearrange": bits < 16}
        run = tiny.run_jobs(source, tmp_path / "results", "evaluate", **settings)
    return launched, run.record("evaluate", "quality.json")


@pytest.fixture(scope="module", autouse=True)
def far_device():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("far")  # autograd needs a name


def test_cuda_stand_in_refuses_mixed_devices():
    with Placement(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device=FAR) + torch.ones(2)


@pytest.mark.parametrize(
    "strategy, bits, states_on_host", [("OneShot", 16, False), ("Iterative", 4, True), ("BlockOBS", 16, True)]
)
def test_cuda_stages_keep_tensors_on_the_device(tmp_path, strategy, bits, states_on_host):
    launched, quality = run_stages(tmp_path, strategy, bits, states_on_host)
    assert {"sweep", "multiply", *(["expand", "round_chunk"] if bits < 16 else ["check", "pack"])} <= launched
    assert 0 < quality["kl_divergence"] < 1
