"""Past each limit of docs/operators.md the error names it, and comes before anything large is allocated."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moe_kernels as mk

ops = torch.ops.moe_kernels
EXPERTS, ROWS, WIDTH, GROUPS, BINS = 4096, 2**30 - 1, 2**20, 1024, 2**16
LITTLE = 2**17  # bytes. A copy of the large argument of any call below would take more.


class Broadcast:
    """Makes arguments of any shape out of one element."""

    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype, device=self.device).expand(shape)

    def ids(self, *shape):
        return self(*shape, dtype=torch.int32)

    def maps(self, tokens, k, rows):
        return self.ids(tokens, k), self.ids(rows)

    def gemm(self, rows=1024, experts=2, outputs=64, inputs=256):
        return mk.grouped_gemm(self(rows, inputs), self(experts, outputs, inputs), self.ids(experts + 1))

    def mlp(self, tokens=1024, k=1, rows=1024, experts=2, d=256, n=64):
        parameters = self(experts, 2 * n, d), self(experts, d, n)
        plan = self.ids(experts + 1), *self.maps(tokens, k, rows)
        return ops.fused_experts(self(tokens, d), self(tokens, k), *parameters, *plan)

    def tally(self, tokens, experts):
        totals = self(experts + 7, dtype=torch.int64)
        return ops._tally(totals, self.ids(tokens, 1), self.ids(tokens, 1), None, experts, 1, 1)


PAST_A_LIMIT = {
    "experts": (EXPERTS, [
        lambda t: mk.route(t(1024, EXPERTS + 1), 2),
        lambda t: mk.route(t(1024, EXPERTS + 1), 2, selection="gumbel"),
        lambda t: mk.make_plan(t.ids(2**20, 2), EXPERTS + 1),
        lambda t: ops.margin_histogram(t(1024, EXPERTS + 1), t(EXPERTS + 1), t.ids(1024, 2)),
        lambda t: t.tally(2**20, EXPERTS + 1),
        lambda t: t.gemm(experts=EXPERTS + 1),
        lambda t: t.mlp(experts=EXPERTS + 1),
        lambda t: ops._grouped_sum(t(1024, 1024), t.ids(2**20)),
        lambda t: ops._grouped_outer(t(1024, 1024), t(1024, 1024), t.ids(EXPERTS + 2), None, False),
        lambda t: mk.Experts(EXPERTS + 1, 64, 64, device=t.device),
        lambda t: mk.routers.Router(1024, EXPERTS + 1, device=t.device),
    ]),
    "choices": (64, [
        lambda t: mk.route(t(2**16, 64), 65),
        lambda t: mk.route(t(2**16, 64), 2**62),
        lambda t: mk.route(t(2**16, 64), 65, keep_threshold=0.2),
    ]),
    "slots": (ROWS, [
        lambda t: mk.route(t(2**29, 8), 2),
        lambda t: mk.route(t(2**29, 8), 2, capacity=1, priority="random"),
        lambda t: mk.route(t(2**29, 8), 2, selection="gumbel"),
        lambda t: mk.make_plan(t.ids(2**29, 2), 8),
        lambda t: mk.make_plan(t.ids(2**29, 2), 8, capacity=1, weights=t(2**29, 2, dtype=torch.bfloat16)),
        lambda t: mk.fused_experts(t(2**29, 8), t.ids(2**29, 2), t(2**29, 2), t(2, 16, 8), t(2, 8, 8)),
        lambda t: ops.permute(t(2**29, 8), *t.maps(2**29, 2, 4)),
        lambda t: ops.permute(t(0, 8), *t.maps(0, 2**32 + 1, 4)),
        lambda t: ops.unpermute(t(4, 0), *t.maps(2**40, 0, 4)),
        lambda t: t.mlp(tokens=2**29, k=2),
        lambda t: t.tally(2**30, 8),
    ]),
    "rows": (ROWS, [
        lambda t: ops.permute(t(1024, 1024), *t.maps(1024, 2, 2**30)),
        lambda t: ops.unpermute(t(2**30, 8), *t.maps(4, 2, 2**30)),
        lambda t: t.gemm(rows=2**30),
        lambda t: t.mlp(rows=2**30),
        lambda t: ops._grouped_sum(t(2**30, 8), t.ids(3)),
        lambda t: ops._grouped_outer(t(2**30, 8), t(2**30, 8), t.ids(3), None, False),
    ]),
    "places": (ROWS, [
        lambda t: mk.route(t(2**16, 64), 2, capacity=2**24),
        lambda t: mk.route(t(2**16, 64), 2, capacity=2**63 - 1),
        lambda t: mk.route(t(2**16, 64), 2, capacity=2**24, selection="gumbel", priority="random"),
        lambda t: mk.route(t(2**28, EXPERTS), 1, capacity=0, capacity_group_size=1),
        lambda t: mk.make_plan(t.ids(2**20, 2), 64, capacity=2**24),
        lambda t: mk.make_plan(t.ids(2**20, 2), 64, capacity=2**24, weights=t(2**20, 2, dtype=torch.bfloat16)),
        lambda t: ops.capacity_scatter(t(4, 8), t.ids(4, 2), t.ids(64, 1).clone().expand(64, 2**24)),
        lambda t: ops.capacity_gather(t(64, 1, 8).clone().expand(64, 2**24, 8), t.ids(4, 2), t.ids(64, 2**24)),
    ]),
    "width": (WIDTH, [
        lambda t: ops.permute(t(4, WIDTH + 1), *t.maps(4, 2, 2**20)),
        lambda t: ops.unpermute(t(8, WIDTH + 1), *t.maps(4, 2, 8)),
        lambda t: ops._unpermute_backward(t(4, WIDTH + 1), *t.maps(4, 2, 8), None, None, True),
        lambda t: ops.capacity_gather(t(4, 1, 1).clone().expand(4, 2, WIDTH + 1), t.ids(4, 2), t.ids(4, 2)),
        lambda t: t.gemm(inputs=WIDTH + 1),
        lambda t: t.gemm(outputs=WIDTH + 1),
        lambda t: t.mlp(d=WIDTH + 1),
        lambda t: t.mlp(n=WIDTH // 2 + 1),
        lambda t: ops._grouped_sum(t(8, WIDTH + 1), t.ids(3)),
        lambda t: ops._grouped_outer(t(8, 8), t(8, WIDTH + 1), t.ids(3), None, False),
        lambda t: mk.Experts(2, WIDTH + 1, 4, device=t.device),
    ]),
    "stack": (ROWS, [
        lambda t: t.gemm(experts=1024, outputs=WIDTH),
        lambda t: t.gemm(experts=1024, inputs=WIDTH),
        lambda t: t.mlp(experts=1024, n=WIDTH // 2),
        lambda t: ops._grouped_outer(t(8, WIDTH), t(8, 8), t.ids(1025), None, False),
    ]),
    "groups": (GROUPS, [
        lambda t: mk.route(t(1024, 2050), 2, expert_groups=GROUPS + 1),
        lambda t: mk.route(t(1024, 2050), 2, expert_groups=GROUPS + 1, selection="gumbel"),
    ]),
    "bins": (BINS, [lambda t: ops.margin_histogram(t(2**16, 64), t(64), t.ids(2**16, 2), bins=BINS + 1)]),
}  # fmt: skip


def bytes_allocated_by(call, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    return max(event.cpu_memory_usage for event in trace.events())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(device, name, autocast):
    limit, calls = PAST_A_LIMIT[name]

    def call_each():
        for call in calls:
            with torch.autocast(device, enabled=autocast), pytest.raises(RuntimeError, match=rf"(most|,) {limit}\b"):
                call(Broadcast(device))

    assert bytes_allocated_by(call_each, device) < LITTLE


def test_a_copy_would_be_seen(device):
    assert bytes_allocated_by(lambda: mk.make_plan(Broadcast(device).ids(2**15, 1), 2), device) >= LITTLE


@pytest.mark.parametrize("autocast", [False, True])
def test_the_most_experts_and_the_widest_row_are_accepted(device, autocast):
    offsets, wide = torch.arange(EXPERTS + 1, device=device).int(), torch.randn(1, WIDTH, device=device)
    w = (offsets[:-1] % 200).float().view(-1, 1, 1)
    with torch.autocast(device, enabled=autocast):
        assert torch.equal(mk.grouped_gemm(torch.ones_like(w[:, 0]), w, offsets).float(), w[:, 0])
        assert torch.equal(mk.capacity_gather(wide[None], mk.make_plan(offsets[None, :1], 1, capacity=1)), wide)
