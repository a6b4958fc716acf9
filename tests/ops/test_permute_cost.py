"""The kernels that move rows, against the fewest bytes that could do their work."""

import torch

import moe_kernels as mk
from tests.support import simulator_trace

TOKENS, WIDTH, EXPERTS, K, CAPACITY = 256, 512, 16, 4, 72


def assert_moves(rows, function):
    with simulator_trace() as events:
        result = function()
    (kernel,) = (event for event in events if event["kind"] == "kernel")
    assert 1 <= kernel["global_sector_bytes"] / (rows * WIDTH * 2) <= 1.1
    return result


def test_each_row_is_read_or_written_once(cuda):
    weights, ids = torch.rand(TOKENS, EXPERTS, device=cuda).topk(K)
    x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device=cuda, requires_grad=True)
    plan, capped = mk.make_plan(ids, EXPERTS), mk.make_plan(ids, EXPERTS, capacity=CAPACITY)
    weights.requires_grad_()

    rows = assert_moves(TOKENS * (1 + K), lambda: mk.permute(x, plan))
    y = assert_moves(TOKENS * (K + 1), lambda: mk.unpermute(rows, plan, weights))
    assert_moves(TOKENS * (1 + 2 * K), lambda: torch.autograd.grad(y, [rows, weights], x))
    buf = assert_moves(TOKENS + EXPERTS * CAPACITY, lambda: mk.capacity_scatter(x, capped))
    assert_moves(int(capped.offsets[-1]) + TOKENS, lambda: mk.capacity_gather(buf, capped, weights))
