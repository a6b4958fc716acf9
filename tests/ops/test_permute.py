import math

import pytest
import torch

import moe_kernels as mk
from moe_kernels.reference import permute as reference
from tests.support import check_against_reference, simulator_trace

# Tokens, k, experts and width: odd widths, several segments of a row, and more choices than a warp has lanes.
SHAPES = [(0, 2, 3, 8), (1, 1, 1, 1), (13, 3, 5, 7), (37, 2, 9, 64), (5, 4, 6, 1025), (6, 2, 3, 1160), (3, 40, 50, 24)]


def plan_of(tokens, k, num_experts, device="cpu", **settings):
    ids = torch.randint(-1, num_experts + 1, (tokens, k))
    ids[:1, 0] = 0
    return mk.make_plan(ids.to(device), num_experts, **settings)


def test_a_small_round_trip_by_hand(device):
    plan = mk.make_plan(torch.tensor([[1, 0], [1, 2], [1, 0]], device=device), 2, capacity=2)
    x, weights = torch.tensor([[1.0], [2], [3]], device=device), torch.tensor([[1.0, 10]] * 3, device=device)
    rows, buf = mk.permute(x, plan), mk.capacity_scatter(x, plan)
    assert rows.flatten().tolist() == buf.flatten().tolist() == [1, 3, 1, 2]
    assert buf.shape == (2, 2, 1)
    assert mk.unpermute(rows, plan, weights).flatten().tolist() == [11, 2, 30]
    assert mk.capacity_gather(buf, plan).flatten().tolist() == [2, 2, 3]


def check(name, inputs, device):
    return check_against_reference(getattr(torch.ops.moe_kernels, name), getattr(reference, name), inputs, device)


@pytest.mark.parametrize(("tokens", "k", "num_experts", "width"), SHAPES)
def test_permute(device, dtype, tokens, k, num_experts, width):
    plan, x = plan_of(tokens, k, num_experts), torch.randn(tokens, width).to(dtype)
    maps = {"row_of_slot": plan.row_of_slot, "slot_of_row": plan.slot_of_row}
    rows = check("permute", {"x": x, **maps}, device)["output"]
    assert torch.equal(rows.cpu(), reference.permute(x, **maps))


@pytest.mark.parametrize("weights_dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "k", "num_experts", "width"), SHAPES)
def test_unpermute(device, dtype, weights_dtype, tokens, k, num_experts, width):
    plan = plan_of(tokens, k, num_experts)
    inputs = {
        "rows": torch.randn(plan.num_rows, width).to(dtype),
        "row_of_slot": plan.row_of_slot,
        "slot_of_row": plan.slot_of_row,
    }
    if weights_dtype:
        inputs["weights"] = torch.rand(tokens, k).to(weights_dtype)
    check("unpermute", inputs, device)


@pytest.mark.parametrize(
    ("tokens", "capacity", "group_size"), [(0, 2, None), (12, 0, None), (12, 30, None), (24, 2, 6)]
)
def test_capacity_scatter_and_gather(device, dtype, tokens, capacity, group_size):
    plan = plan_of(tokens, 2, 4, capacity=capacity, capacity_group_size=group_size)
    maps = {"place_of_slot": plan.place_of_slot, "slot_of_place": plan.slot_of_place}
    buf = check("capacity_scatter", {"x": torch.randn(tokens, 24).to(dtype), **maps}, device)["output"]
    assert buf.shape == (4, capacity * (tokens // group_size if group_size else 1), 24)
    check(
        "capacity_gather", {"buf": torch.randn(buf.shape).to(dtype), **maps, "weights": torch.rand(tokens, 2)}, device
    )


def test_unused_rows_and_dropped_weights_may_hold_nan(device):
    plan = plan_of(20, 2, 3, device)
    rows = torch.randn(40, 8, device=device).masked_fill(plan.slot_of_row[:, None] < 0, math.nan).requires_grad_()
    weights = torch.rand(20, 2, device=device).masked_fill(plan.row_of_slot < 0, math.nan).requires_grad_()
    y = mk.unpermute(rows, plan, weights)
    y.sum().backward()
    assert y.isfinite().all()
    assert torch.equal(rows.grad.any(1), plan.slot_of_row >= 0)
    assert torch.equal(weights.grad != 0, plan.row_of_slot >= 0)


def test_strided_and_misaligned_inputs(device, dtype):
    plan, storage = plan_of(8, 2, 3, device), torch.randn(16 * 16 + 1, device=device).to(dtype)
    weights = torch.rand(2, 8, device=device).T
    for rows in (storage[1:].view(16, 16), storage[1:].view(16, 16).T):
        dense = rows.clone(memory_format=torch.contiguous_format)
        assert torch.equal(mk.permute(rows[:8], plan), mk.permute(dense[:8], plan))
        assert torch.equal(mk.unpermute(rows, plan, weights), mk.unpermute(dense, plan, weights.contiguous()))


def test_indices_out_of_range_are_skipped(device):
    hostile = torch.tensor([0, 4, -5, 2**31 - 1], dtype=torch.int32, device=device)
    plan = mk.Plan(hostile, hostile.view(2, 2), hostile)
    x, weights = (torch.ones(2, width, device=device, requires_grad=True) for width in (8, 2))
    rows = mk.permute(x, plan)
    y = mk.unpermute(rows, plan, weights)
    y.sum().backward()
    assert rows.sum(1).tolist() == [8, 0, 0, 0]
    assert y.sum(1).tolist() == x.grad.sum(1).tolist() == weights.grad.sum(1).tolist() == [8, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan: mk.permute(torch.zeros(5, 8), plan), r"x must have shape \[the plan's tokens, width\]"),
        (lambda plan: mk.permute(torch.zeros(4, 8).double(), plan), "x must have dtype"),
        (lambda plan: mk.unpermute(torch.zeros(7, 8), plan), r"rows must have shape \[the plan's rows, width\]"),
        (lambda plan: mk.unpermute(torch.zeros(6, 8), plan, torch.zeros(4, 3)), "weights must have shape"),
        (lambda plan: mk.capacity_gather(torch.zeros(2, 3, 8), plan), "buf must have shape"),
        (lambda _: mk.capacity_scatter(torch.zeros(4, 8), plan_of(4, 2, 3)), "plan must be made with a capacity"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(plan_of(4, 2, 3, capacity=2))


def test_opcheck(device):
    plan, ops = plan_of(6, 2, 3, device, capacity=3), torch.ops.moe_kernels
    x, rows, buf, weights = (
        torch.randn(shape, device=device, requires_grad=True) for shape in [(6, 8), (9, 8), (3, 3, 8), (6, 2)]
    )
    torch.library.opcheck(ops.permute, (x, plan.row_of_slot, plan.slot_of_row))
    torch.library.opcheck(ops.unpermute, (rows, plan.row_of_slot, plan.slot_of_row, weights))
    torch.library.opcheck(ops.capacity_scatter, (x, plan.place_of_slot, plan.slot_of_place))
    torch.library.opcheck(ops.capacity_gather, (buf, plan.place_of_slot, plan.slot_of_place, weights))


def test_each_pass_is_one_launch(cuda):
    plan = plan_of(16, 2, 3, cuda)
    x, weights = (torch.randn(16, width, device=cuda, requires_grad=True) for width in (64, 2))
    with simulator_trace() as events:
        torch.autograd.grad(mk.unpermute(mk.permute(x, plan), plan, weights), (x, weights), x.detach())
    assert [event["kind"] for event in events] == ["kernel"] * 4
