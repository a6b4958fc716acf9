"""More than 2^31 permuted elements. Only the last tokens are not zero, so an address that wraps shows in the others."""

import pytest
import torch

import moe_kernels as mk
from tests.support import check_against_reference

pytestmark = pytest.mark.huge
TOKENS, K, WIDE, NARROW, LAST = 40000, 8, 7168, 16, 4


def after_zeros(last):
    return torch.cat([last.new_zeros(TOKENS - LAST, last.shape[1]), last])


def every_expert(like):
    """Each token has a row in each expert, so the last tokens have the very last rows."""
    return torch.arange(K, device=like.device).expand(len(like), K)


def test_permute_and_combine(device):
    x = after_zeros(torch.randn(LAST, WIDE, device=device).bfloat16())
    plan = mk.make_plan(every_expert(x), K)
    rows = mk.permute(x, plan)
    assert rows.numel() > 2**31 and torch.equal(rows[-TOKENS:], x)
    assert torch.equal(mk.unpermute(rows, plan), K * x)


def check_last_tokens(device, function, plain, inputs):
    def among_all_tokens(x, weights, **parameters):
        everyone = after_zeros(x)
        everyone.register_hook(lambda grad: stray.append(grad[:-LAST].any().item()))
        y = function(everyone, after_zeros(weights), **parameters)
        stray.append(y[:-LAST].any().item())
        return y[-LAST:]

    stray = []
    inputs = {name: value.bfloat16() for name, value in inputs.items()} | {"weights": torch.rand(LAST, K)}
    check_against_reference(among_all_tokens, plain, inputs, device)
    assert stray == [False, False]


@pytest.mark.parametrize(("inputs", "outputs"), [(WIDE, NARROW), (NARROW, WIDE)])
def test_permute_gemm_combine_and_backward(device, inputs, outputs):
    def composed(x, weights, w):
        plan = mk.make_plan(every_expert(x), K)
        return mk.unpermute(mk.grouped_gemm(mk.permute(x, plan), w, plan.offsets), plan, weights)

    def plain(x, weights, w):
        return ((x @ w.mT) * weights.T[..., None]).sum(0).to(x.dtype)

    check_last_tokens(device, composed, plain, {"x": torch.randn(LAST, inputs), "w": torch.randn(K, outputs, inputs)})


def test_fused_experts(device):
    def fused(x, weights, w_up, w_down):
        return mk.fused_experts(x, every_expert(x), weights, w_up, w_down, activation="relu2")

    def plain(x, weights, w_up, w_down):
        return (((x @ w_up.mT).relu().square() @ w_down.mT) * weights.T[..., None]).sum(0).to(x.dtype)

    parameters = {"w_up": torch.randn(K, NARROW, WIDE) / WIDE**0.5, "w_down": torch.randn(K, WIDE, NARROW)}
    check_last_tokens(device, fused, plain, {"x": torch.randn(LAST, WIDE)} | parameters)
