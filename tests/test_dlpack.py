"""Other libraries' arrays reach the kernels with no copy."""

import os
import runpy
from pathlib import Path

import pytest
import torch

import moe_kernels as mk


def operands():
    return [torch.randn(shape) / 4 for shape in [(12, 32), (12, 4), (4, 32, 32), (4, 32, 16)]]


def on_tensors(x, logits, w_up, w_down):
    routing = mk.route(logits, 2)
    return mk.fused_experts(x, routing.experts, routing.weights, w_up, w_down)


def test_numpy_arrays():
    arrays = [tensor.numpy().copy() for tensor in operands()]
    shared = [torch.from_dlpack(array) for array in arrays]
    before = on_tensors(*shared)
    arrays[3] *= 2
    assert before.any() and torch.equal(on_tensors(*shared), 2 * before)


@pytest.mark.skipif("PTXSIM" in os.environ, reason="CuPy links the CUDA runtime statically, which ptxsim refuses")
def test_cupy_example(cuda, monkeypatch):
    cupy = pytest.importorskip("cupy")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "cupy_arrays.py"))
    tensors = operands()
    expected = on_tensors(*(tensor.to(cuda) for tensor in tensors)).cpu()
    fused_experts, addresses = mk.fused_experts, []

    def spy(x, experts, weights, w_up, w_down, **options):
        y = fused_experts(x, experts, weights, w_up, w_down, **options)
        addresses.extend(tensor.data_ptr() for tensor in (x, w_up, w_down, y))
        return y

    monkeypatch.setattr(mk, "fused_experts", spy)
    x, logits, w_up, w_down = (cupy.asarray(tensor.numpy()) for tensor in tensors)
    y = example["moe"](x, logits, w_up, w_down)
    assert addresses == [array.data.ptr for array in (x, w_up, w_down, y)]
    assert torch.equal(torch.from_numpy(y.get()), expected)
    example["main"]()
