import pytest
import torch

import moe_kernels as mk
from moe_kernels.reference import plan as reference
from tests.support import simulator_trace

PRIORITIES = ["choice", "token", "prefix", "weight", "random", "confidence"]


def check_plan(experts, num_experts, device, weights=None, **settings):
    expected = mk.Plan(*reference.make_plan(experts, num_experts, weights=weights, **settings))
    plan = mk.make_plan(
        experts.to(device), num_experts, weights=weights if weights is None else weights.to(device), **settings
    )
    torch.testing.assert_close(vars(plan), vars(expected), rtol=0, atol=0, check_device=False)


def test_a_small_plan_by_hand(device):
    plan = mk.make_plan(torch.tensor([[2, 0], [0, 3], [2, 2]], device=device), 3)
    assert plan.offsets.tolist() == [0, 2, 2, 5]
    assert plan.row_of_slot.tolist() == [[2, 0], [1, -1], [3, 4]]
    assert plan.slot_of_row.tolist() == [1, 2, 0, 4, 5, -1]
    assert (plan.num_experts, plan.num_rows) == (3, 6)


@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "k", "num_experts"),
    [(0, 2, 4), (3, 0, 4), (1, 1, 1), (1, 8, 256), (67, 3, 5), (512, 8, 1025), (1201, 7, 60), (1100, 9, 4096)],
)
def test_matches_the_reference(device, ids, tokens, k, num_experts):
    check_plan(torch.randint(-1, num_experts + 1, (tokens, k), dtype=ids), num_experts, device)


def test_many_slots_on_few_experts(device):
    check_plan((torch.rand(35000, 2) ** 8 * 5).int(), 7, device)


def test_wide_ids_do_not_wrap_into_range(device):
    experts = torch.tensor([[2**32, 1], [2**32 + 1, -(2**32)], [-(2**63), 2**63 - 1]])
    assert mk.make_plan(experts.to(device), 2).offsets.tolist() == [0, 0, 1]
    check_plan(experts, 2, device, capacity=1)


def test_a_nan_key_ties_with_minus_infinity(device):
    ids, keys = torch.zeros(3, 1, dtype=torch.int32), torch.tensor([[torch.nan], [-torch.inf], [torch.nan]])
    plan = mk.make_plan(ids.to(device), 1, capacity=1, priority="weight", weights=keys.to(device))
    assert plan.slot_of_row.tolist() == [0]


def test_strided_ids(device):
    check_plan(torch.randint(6, (3, 40)).T, 6, device)


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize(
    ("tokens", "k", "num_experts", "capacity", "group_size"),
    [
        (0, 2, 3, 2, None),
        (0, 2, 3, 2, 4),
        (9, 2, 3, 0, None),
        (4, 2, 2, 16, None),
        (90, 3, 5, 4, 10),
        (2500, 2, 2, 1100, None),
    ],
)
def test_capacity_matches_the_reference(device, priority, tokens, k, num_experts, capacity, group_size):
    experts = torch.randint(-1, num_experts + 1, (tokens, k))
    weights = (torch.randn(tokens, k) * 4).round() / 3  # with ties, and zeros of both signs
    weights[::17] = torch.nan
    settings = {"capacity": capacity, "capacity_group_size": group_size, "priority": priority}
    check_plan(experts, num_experts, device, weights, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experts": torch.zeros(4, 2)}, "experts must have dtype int32 or int64, got float32"),
        ({"experts": torch.zeros(4, dtype=torch.int32)}, r"experts must have shape \[tokens, k\]"),
        ({"num_experts": 0}, "num_experts must be at least 1, got 0"),
        ({"num_experts": 4097}, "num_experts must be at most 4096, got 4097"),
        ({"capacity": -1}, "capacity must be at least 0"),
        ({"capacity": 2**29}, "number of places.*at most"),
        ({"capacity": 1, "capacity_group_size": 3}, "capacity_group_size must be a positive divisor.*4, got 3"),
        ({"priority": "first"}, "priority must be one of 'choice', .*got 'first'"),
        ({"capacity": 1, "priority": "weight"}, "priority 'weight' needs weights"),
        ({"capacity": 1, "weights": torch.ones(4, 3)}, "weights must have shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        mk.make_plan(**{"experts": torch.zeros(4, 2, dtype=torch.int32), "num_experts": 3} | arguments)


@pytest.mark.parametrize("settings", [(), (3, 6)])
def test_opcheck(device, settings):
    torch.library.opcheck(torch.ops.moe_kernels.make_plan, (torch.randint(5, (12, 2), device=device), 5, *settings))


@pytest.mark.parametrize("tokens", [1, 3000])
def test_is_one_launch(cuda, tokens):
    experts = torch.randint(64, (tokens, 8), device=cuda)
    with simulator_trace() as events:
        mk.make_plan(experts, 64)
    assert [event["kind"] for event in events] == ["kernel"]
