from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moe_kernels as mk
from moe_kernels.parallel import Placement
from tests.parallel import cases
from tests.parallel.cases import WIDTH, batches, make_layer, spread

TRACES = Path(__file__).parents[1] / "data" / "traces" / "granite_router_logits.npz"


@pytest.mark.parametrize("replicas", [0, 8])
def test_every_traced_layer_is_within_a_tenth_of_the_mean_on_8_ranks(replicas):
    traces = np.load(TRACES)
    assert len(traces) == 3
    for logits in traces.values():
        load = mk.route(torch.from_numpy(logits).flatten(0, 1), 8).counts
        mean = load.sum().item() / 8
        assert max(Placement.in_order(32, 8).rank_load(load)) > 1.1 * mean
        loads = Placement.balanced(load, 8, replicas=replicas).rank_load(load)
        assert sum(loads) == pytest.approx(8 * mean) and max(loads) <= 1.1 * mean


def test_replicas_go_to_the_hot_experts():
    load = [90, 2, 2, 2]
    placement = Placement.balanced(load, 4, replicas=4)
    assert all(0 in held for held in placement.experts)
    assert max(placement.rank_load(load)) == 24.5


@pytest.mark.parametrize("seed", range(4))
def test_no_rank_holds_an_expert_twice(seed):
    torch.manual_seed(seed)
    for num_experts, num_ranks, replicas in ((1, 1, 0), (2, 4, 2), (2, 4, 6), (7, 3, 8), (12, 4, 12), (256, 32, 32)):
        load = torch.randn(num_experts).mul(seed).exp().floor() * (seed > 0)
        placement = Placement.balanced(load, num_ranks, replicas=replicas)
        assert (placement.num_experts, len(placement.seats)) == (num_experts, num_experts + replicas)
        assert all(len(set(held)) == len(held) for held in placement.experts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Placement([[0, 1], [2]]), "give each rank as many"),
        (lambda: Placement([]), "give each rank as many"),
        (lambda: Placement([[0], [2]]), "every id from 0"),
        (lambda: Placement.balanced([1, 2, 3], 2), "multiple of num_ranks"),
        (lambda: Placement.balanced([1, 2], 0), "num_ranks must be positive"),
        (lambda: Placement.balanced([1, 2], 2, replicas=-2), "replicas must not be negative"),
        (lambda: Placement.balanced([1, 2], 2, replicas=4), "replicas must be at most 2"),
        (lambda: Placement.balanced([[1, 2]], 2), "load must have shape"),
        (lambda: Placement.balanced([], 2), "load must have shape"),
        (lambda: Placement.balanced([1, float("nan")], 2), "load must be finite"),
        (lambda: Placement.in_order(4, 2).rank_load([1, 2]), r"load must have shape \[4\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("settings", [{}, {"capacity_factor": 1.0}], ids=str)
def test_a_live_layer_keeps_its_outputs(world, settings):
    plain = make_layer(**settings)
    plain.router.bias = torch.tensor([1.0, 0.1, 0, 0, 0, 0, 0, 0])
    layer, x = spread(plain), batches((30, 7, 0, 11))[dist.get_rank()]
    seen = {layer.experts.placement}
    for replicas in (0, 4, 8, 0):
        with torch.inference_mode():
            seen.add(layer.experts.rebalance(layer.router(x).counts, replicas=replicas))
        assert len(layer.experts.w_up.to_local()) == (8 + replicas) // world
        cases.assert_close(layer(x)[0], plain(x)[0])
    assert len(seen) == 4


@pytest.mark.parametrize("world", [2])
def test_replicas_share_a_hot_experts_tokens(world):
    layer = mk.parallel.ExpertParallel(mk.Experts(2, WIDTH, 8))
    layer.rebalance([10, 0], replicas=2)
    with cases.exchanges() as spy:
        y = layer(torch.randn(10, WIDTH), torch.zeros(10, 1, dtype=torch.int32), torch.ones(10, 1))
    assert spy.call_args_list[1].args[3] == [5, 5]
    with pytest.raises(RuntimeError, match="replicas is for serving"):
        y.sum().backward()


@pytest.mark.parametrize("world", [4])
def test_gradients_move_with_their_experts(world):
    plain, xs = make_layer(), batches((5, 6, 7, 8))
    layer = spread(plain, init_device_mesh("cpu", (2, 2)))
    for experts in ([[7, 2, 1, 4], [0, 3, 6, 5]], [[5, 4, 0, 2], [1, 3, 7, 6]]):
        cases.loss_of(*layer(xs[dist.get_rank()])).backward()
        cases.backward_in_one_process(plain, xs)
        with pytest.warns(UserWarning, match="without optimizer="):
            layer.experts.place(Placement(experts))
        cases.assert_same_gradients(layer.experts, plain.experts)


@pytest.mark.parametrize("world", [2])
def test_a_refused_placement_changes_nothing(world):
    plain = make_layer(4)
    layer = spread(plain)
    experts, optimizer = layer.experts, torch.optim.SGD(layer.parameters())
    refused = {
        "the same on every rank": lambda: experts.place(
            Placement([[0, 1 + dist.get_rank()], [2 - dist.get_rank(), 3]])
        ),
        "for 4 experts on 2 ranks": lambda: experts.place(Placement.in_order(4, 4)),
        "must be a Placement": lambda: experts.place([[0, 1], [2, 3]]),
        "keep the number of seats": lambda: experts.rebalance([1, 2, 3, 4], replicas=2, optimizer=optimizer),
        r"load must have shape \[4\]": lambda: experts.rebalance([1, 2]),
    }
    for message, call in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    cases.check_against_one_process(layer, plain, batches((3, 4)))
