"""The whole layer gives the same bits again, and in any batch."""

import os

import pytest
import torch

import moe_kernels as mk
from tests.layers import D, N, assert_equal, step

SIMULATED = "PTXSIM" in os.environ  # some thousands of times slower, so it gets fewer tokens


def big_layer(d, device, dtype, **settings):
    return mk.MoE(mk.routers.MixtralRouter(d, 64, k=8), mk.Experts(64, d, N, **settings)).to(device, dtype)


def test_runs_repeat_bit_for_bit(device):
    tokens, runs = (48, 3) if SIMULATED else (4096, 20)
    layer, x = big_layer(D, device, torch.bfloat16), torch.randn(tokens, D).to(device, torch.bfloat16)
    expected = step(layer, x)
    try:
        for run in range(1, runs):
            torch.use_deterministic_algorithms(run % 2 == 0)
            layer.zero_grad()
            assert_equal(step(layer, x), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@torch.no_grad()
def test_a_token_gets_the_same_bits_in_any_batch(device, dtype):
    d, sizes = (64, (7, 40)) if SIMULATED else (256, (7, 4096))
    layer = big_layer(d, device, dtype, batch_invariant=True)

    def run(x):
        routing = layer.router(x)
        return routing.logits, routing.experts, layer(x)[0]

    token = torch.randn(1, d).to(device, dtype)
    alone = run(token)
    torch.testing.assert_close(alone[0], token.float() @ layer.router.weight.float().T)
    for size in sizes:
        among = run(torch.cat([token, torch.randn(size - 2, d).to(token), token]))
        assert_equal([result[[0, -1]] for result in among], [result.expand(2, -1) for result in alone])
