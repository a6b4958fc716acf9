import math

import pytest
import torch

import moe_kernels as mk
from moe_kernels import routers
from moe_kernels.ops.tally import tally
from moe_kernels.reference import tally as reference
from tests.routers.support import skewed, trace
from tests.support import simulator_trace


def test_a_small_summary_by_hand(device):
    model = torch.nn.ModuleDict({"first": routers.SwitchRouter(1, 4, capacity=2, reroute=1, device=device)})
    first, second = torch.tensor([0, 0, 0, 0, 0, 0, 1, 3]), torch.tensor([1, 1, 1, 1, 1, 2, 0, 0])
    logits = (2 * torch.eye(4)[first] + torch.eye(4)[second]).view(2, 4, 4)
    with mk.RoutingStats(model, parts=2) as stats:
        routing = model["first"].route(logits.to(device), torch.arange(8, device=device) < 7)
    model["first"].route(logits.to(device))
    assert routing.experts.flatten().tolist() == [0, 0, 1, -1, -1, 2, 1, -1]
    expected = {
        "tokens": 7,
        "overload": 6 / (7 / 4),
        "dead_experts": 2,
        "entropy": (6 / 7 * math.log(7 / 6) + 1 / 7 * math.log(7)) / math.log(4),
        "experts_per_token": 5 / 7,
        "drop_rate": 2 / 7,
        "reroute_rate": 2 / 7,
        "unrouted_rate": 2 / 7,
        "repeat_rate": 4 / 5,
        "drop_rate_by_position/0": 1 / 4,
        "drop_rate_by_position/1": 1 / 3,
    }
    assert stats.summary(per_expert=False) == pytest.approx({f"first/{name}": it for name, it in expected.items()})
    summary = stats.summary(reset=True)
    assert [summary[f"first/load/{expert}"] for expert in range(4)] == [6, 1, 0, 0]
    assert set(stats.summary().values()) == {0.0}


@pytest.mark.parametrize("layer", [0, 11, 22])
def test_matches_the_statistics_of_a_real_model(device, layer):
    logits, recorded = trace(layer)
    router = routers.OpenMoERouter(1, 32, k=8, priority="token")
    with mk.RoutingStats(router) as stats:
        for half in logits.to(device).chunk(2):
            router.route(half)
    summary = stats.summary()
    names = {
        "overload": "load_max_over_mean",
        "repeat_rate": "first_choice_repeat_rate",
        "drop_rate": "drop_rate_cf_1_25",
    }
    for ours, theirs in names.items():
        assert summary[f"router/{ours}"] == pytest.approx(recorded[theirs], abs=1e-4)
    quarters = [summary[f"router/drop_rate_by_position/{part}"] for part in range(4)]
    assert quarters == pytest.approx(recorded["drop_rate_cf_1_25_by_quarter"], abs=1e-4)


@pytest.mark.parametrize(("tokens", "k", "num_experts", "sequence"), [(0, 2, 3, 1), (1500, 3, 5, 7), (40, 9, 4096, 40)])
def test_the_kernel_matches_the_reference_on_any_ids(device, tokens, k, num_experts, sequence):
    choices, experts = torch.randint(-2, num_experts + 2, (2, tokens, k), dtype=torch.int32)
    expected, mask = torch.full((5 + num_experts + 2 * 3,), 2**40), torch.rand(tokens) < 0.8
    tensors = [tensor.clone().to(device) for tensor in (expected, choices, experts, mask)]
    tally(*tensors, num_experts, sequence, 3)
    reference.tally(expected, choices, experts, mask, num_experts, sequence, 3)
    assert torch.equal(tensors[0].cpu(), expected)
    torch.library.opcheck(torch.ops.moe_kernels._tally, (*tensors, num_experts, sequence, 3))


def test_counting_is_one_launch(cuda):
    router, logits = routers.MixtralRouter(1, 8, device=cuda), torch.randn(2, 9, 8, device=cuda)
    with mk.RoutingStats(router), simulator_trace() as events:
        router.route(logits)
    assert [event["kind"] for event in events] == ["kernel"] * 3


def test_two_observers_keep_their_own_counts():
    router = routers.MixtralRouter(4, 8)
    outer = mk.RoutingStats(router)
    with torch.inference_mode(), mk.RoutingStats(router) as inner:
        router(torch.randn(3, 4))
    router(torch.randn(5, 4))
    assert (inner.summary(reset=True)["router/tokens"], outer.summary()["router/tokens"]) == (3, 8)


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    model = torch.nn.ModuleList([routers.SwitchRouter(1, 4), routers.MixtralRouter(1, 6)])
    stats = mk.RoutingStats(model)
    counts = [router.route(skewed(2, 30, router.num_experts)).counts for router in model]
    figure = stats.plot(tmp_path / "load.png")
    assert figure.axes[0].images[0].get_array()[1].tolist() == pytest.approx((counts[1] / 20).tolist())
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_bad_arguments():
    with pytest.raises(ValueError, match="model must hold a router"):
        mk.RoutingStats(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="parts must be from 1 to 1024, got 0"):
        mk.RoutingStats(routers.MixtralRouter(1, 2), parts=0)
    ids = torch.zeros(3, 1, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"totals must have shape \[columns\] = \[9\]"):
        tally(torch.zeros(8, dtype=torch.int64), ids, ids, None, 2, 3, 1)
