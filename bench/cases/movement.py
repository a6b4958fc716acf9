"""Moving tokens into expert order or capacity buffers, and back."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import moe_kernels as mk

from ..contest import Benchmark, Contest, plain_and_compiled, ready
from ..peers import megatron, plain
from ..workload import Workload
from .routing import capacity_of


def _contest(
    work: Workload, name: str, source: Tensor, plan: mk.Plan, index: Tensor, rows: int, weights: Sequence[Tensor] = ()
) -> Contest:
    """`index` is the map that plain PyTorch gathers by, and `rows` the number that must be read or written."""
    dropless = plan.place_of_slot is None
    maps = (plan.row_of_slot, plan.slot_of_row) if dropless else (plan.place_of_slot, plan.slot_of_place)
    row_bytes = work.model.d * work.dtype.itemsize
    moved = (work.tokens + rows) * row_bytes
    if work.training:
        moved += moved + len(weights) * rows * row_bytes

    def copy() -> Callable[[], Tensor]:
        original = torch.ones(moved // 2, dtype=torch.uint8, device=work.device)
        return original.clone

    return Contest(
        ours={
            name: ready(getattr(mk, name), source, plan, *weights),
            "torch.ops": ready(getattr(torch.ops.moe_kernels, name), source, *maps, *weights),
        },
        peers=plain_and_compiled("torch", getattr(plain, name), source, index.long(), *weights),
        leaves=[source, *weights],
        moved_bytes=moved,
        yardsticks={"clone of as many bytes": copy},
    )


def permute(work: Workload) -> Contest:
    plan = mk.make_plan(work.ids, work.model.num_experts)
    contest = _contest(work, "permute", work.x, plan, plan.slot_of_row // work.model.k, work.slots)
    contest.peers["Megatron-Core"] = partial(megatron.permute, work)
    return contest


def unpermute(work: Workload) -> Contest:
    plan = mk.make_plan(work.ids, work.model.num_experts)
    rows = work.random(work.slots, work.model.d).requires_grad_()
    return _contest(work, "unpermute", rows, plan, plan.row_of_slot, work.slots, [work.weights])


def capacity_scatter(work: Workload) -> Contest:
    plan = mk.make_plan(work.ids, work.model.num_experts, capacity=capacity_of(work))
    assert plan.slot_of_place is not None
    tokens = torch.where(plan.slot_of_place < 0, work.tokens, plan.slot_of_place // work.model.k)
    return _contest(work, "capacity_scatter", work.x, plan, tokens, tokens.numel())


def capacity_gather(work: Workload) -> Contest:
    plan = mk.make_plan(work.ids, work.model.num_experts, capacity=capacity_of(work))
    assert plan.place_of_slot is not None
    buf = work.random(work.model.num_experts, capacity_of(work), work.model.d).requires_grad_()
    return _contest(work, "capacity_gather", buf, plan, plan.place_of_slot, int(plan.offsets[-1]), [work.weights])


BENCHMARKS = [
    Benchmark(case.__name__, case, (1024,)) for case in (permute, unpermute, capacity_scatter, capacity_gather)
]
