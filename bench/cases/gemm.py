"""The grouped GEMM alone, with the shape of the up projection."""

import torch

import moe_kernels as mk

from ..contest import Benchmark, Call, Contest, ready
from ..peers import plain
from ..workload import Workload


def grouped_gemm(work: Workload) -> Contest:
    num_experts = work.model.num_experts
    offsets = mk.make_plan(work.ids, num_experts).offsets
    counts, rows = offsets.diff(), work.random(work.slots, work.model.d).requires_grad_()
    w = work.matrices()["w_up"].detach().requires_grad_()

    def balanced() -> Call:
        each = max(work.slots // num_experts, 1)
        return lambda: torch.bmm(rows[: each * num_experts].view(-1, each, work.model.d), w[: len(rows)].mT)

    passes = 3 if work.training else 1
    stacks = work.active_experts * (2 if work.training else 1) + work.training * num_experts
    return Contest(
        ours={
            "grouped_gemm": ready(mk.grouped_gemm, rows, w, offsets),
            "torch.ops": ready(torch.ops.moe_kernels.grouped_gemm, rows, w, offsets),
        },
        peers={
            "torch loop": ready(plain.loop_gemm, rows, w, counts.tolist()),
            "torch grouped_mm": ready(plain.grouped_mm, rows, w, counts),
        },
        leaves=[rows, w],
        flops=passes * 2 * work.slots * w[0].numel(),
        moved_bytes=stacks * w[0].nbytes + passes * work.slots * sum(w.shape[1:]) * w.itemsize,
        yardsticks={"balanced bmm": balanced},
        tiled=lambda tile: ready(mk.grouped_gemm, rows, w, offsets, tile=tile)(),
    )


BENCHMARKS = [Benchmark("grouped_gemm", grouped_gemm, (64,), (8192,))]
