import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import moe_kernels as mk
from moe_kernels.parallel import ExpertParallel, exchange
from moe_kernels.reference.experts import fused_experts
from tests.parallel import cases
from tests.parallel.cases import WIDTH, batches, check_against_one_process, make_layer, spread
from tests.support import assert_within_rule

two_ranks = pytest.mark.parametrize("world", [2])
four_ranks = pytest.mark.parametrize("world", [4])
SIZINGS = {"dropless": ({}, None), "capacity": ({"capacity_factor": 0.75}, None), "max_tokens": ({}, 24)}
each_sizing = pytest.mark.parametrize(("settings", "max_tokens"), SIZINGS.values(), ids=SIZINGS)


@each_sizing
@pytest.mark.parametrize("sizes", [(8, 8, 8, 8), (24, 3, 1, 10), (0, 9, 0, 2), (0, 0, 0, 0)], ids=str)
def test_equals_one_process(world, sizes, settings, max_tokens):
    plain = make_layer(shared=True, **settings)
    check_against_one_process(spread(plain, max_tokens=max_tokens), plain, batches(sizes[:world]))


@pytest.mark.parametrize(
    ("router", "settings"),
    [
        ("SwitchRouter", {"k": 1, "jitter": 0.0}),
        ("DeepSeekV2Router", {"exempt_share": 0.0}),
        ("DeepSeekV3Router", {}),
        ("ExpertChoiceRouter", {}),
        ("TopPRouter", {}),
        ("Router", {"capacity": 1, "capacity_group_size": 4, "reroute": 2}),
    ],
)
def test_routers(world, router, settings):
    plain = make_layer(router=getattr(mk.routers, router), **settings)
    check_against_one_process(spread(plain), plain, batches((16, 4, 8, 12)[:world]))


@four_ranks
def test_rows_of_a_mesh_are_replicas(world):
    plain = make_layer(num_experts=6)
    check_against_one_process(spread(plain, init_device_mesh("cpu", (2, 2))), plain, batches((5, 0, 7, 3)))


@two_ranks
def test_gradients_are_those_of_the_mean_loss(world, device):
    group, plain = cases.group_on(device), make_layer(4, k=2).to(device)
    layer, x = spread(plain, group), torch.randn(16, WIDTH).to(device)
    layer(x.chunk(2)[dist.get_rank()])[0].square().mean().backward()
    cases.average_replicated_gradients(layer)
    plain(x)[0].square().mean().backward()
    cases.assert_same_gradients(layer, plain)


@two_ranks
@pytest.mark.parametrize("settings", [{}, {"capacity": 2}, {"capacity_factor": 1.0}], ids=str)
def test_uneven_ranks_all_routed_to_the_first(world, device, settings):
    group, plain = cases.group_on(device), make_layer(4, k=2, **settings).to(device)
    plain.router.bias = torch.tensor([9.0, 9, 0, 0], device=device)
    layer = spread(plain, group)
    for sizes in ((5, 3), (5, 0)):
        layer.zero_grad(), plain.zero_grad()
        check_against_one_process(layer, plain, batches(sizes, device))
        assert plain.experts.w_up.grad[:2].any() and not plain.experts.w_up.grad[2:].any()


@two_ranks
@pytest.mark.parametrize("capacity", [None, 2])
def test_takes_any_ids_and_obeys_the_plan(world, capacity):
    plain = mk.Experts(4, WIDTH, 8, activation="geglu", limit=0.3)
    layer = ExpertParallel(plain)
    experts = torch.tensor([[0, 0, 3], [-1, 4, 2], [2**40, -7, 1], [4, 4, 4], [3, 3, 3], [0, 1, 2]])
    plan = mk.make_plan(experts, 4, capacity=capacity) if capacity else None
    x, weights = torch.randn(6, WIDTH), torch.rand(6, 3, requires_grad=True)
    for placement in ([[0, 1], [2, 3]], [[3, 0], [2, 1]]):
        layer.place(mk.parallel.Placement(placement))
        y, expected = layer(x, experts, weights, plan), plain(x, experts, weights, plan)
        cases.assert_close(y, expected)
        cases.assert_close(*(torch.autograd.grad(output.sum(), weights)[0] for output in (y, expected)))


def test_a_token_crosses_to_a_rank_once_after_one_exchange_of_counts(world):
    layer, x = spread(make_layer(k=6)), torch.randn(10, WIDTH)
    ranks = layer.router(x).experts // (8 // world)
    with cases.exchanges() as spy:
        layer(x)
    counts, tokens, _labels, _results = spy.call_args_list
    assert counts.args[1].shape == (world, 2)
    assert tokens.args[3] == [(ranks == rank).any(1).sum().item() for rank in range(world)]
    assert tokens.args[1].shape == (sum(tokens.args[3]), WIDTH)


@four_ranks
@pytest.mark.parametrize(("settings", "max_tokens", "calls"), [({"capacity": 3}, None, 4), ({}, 12, 3)])
def test_shapes_do_not_follow_the_routing(world, settings, max_tokens, calls):
    layer, shapes = spread(make_layer(**settings), max_tokens=max_tokens), []
    for x in (torch.randn(12, WIDTH), torch.ones(12, WIDTH)):
        with cases.exchanges() as spy:
            layer(x)
        shapes.append([(call.args[0].shape, call.args[1].shape) for call in spy.call_args_list])
    assert shapes[0] == shapes[1] and len(shapes[0]) == calls
    assert shapes[0][-1][0] == (4 * (max_tokens or 2 * 3), WIDTH)


@four_ranks
def test_saves_activations_only_for_its_own_slots(world):
    layer, saved = spread(make_layer(k=4, expert_size=11)), []
    x = torch.randn(32, WIDTH)  # the same on every rank
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        layer(x)
    mine = (layer.router(x).experts // 2 == dist.get_rank()).sum().item()
    assert (world * mine, 22) in saved


@two_ranks
def test_shared_expert_runs_while_tokens_travel_in_both_directions(world):
    layer, events = spread(make_layer(shared=True)), []
    layer.shared.register_forward_hook(lambda *_: events.append("shared"))
    layer.shared.register_full_backward_hook(lambda *_: events.append("shared"))

    def logged(name):
        method = getattr(exchange._Link, name)
        return mock.patch.object(exchange._Link, name, lambda *a, **k: (events.append(name), method(*a, **k))[1])

    with logged("start"), logged("finish"):
        layer(torch.randn(2, 3, WIDTH, requires_grad=True))[0].sum().backward()
    dispatch, combine = ["start", "shared", "finish"], ["start", "finish"]
    assert events == dispatch + combine + combine + dispatch


@two_ranks
@each_sizing
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(world, reentrant, settings, max_tokens):
    plain = make_layer(shared=True, **settings)
    layer = spread(plain, max_tokens=max_tokens)
    check_against_one_process(layer, plain, batches((7, 0)), partial(checkpoint, layer, use_reentrant=reentrant))


@two_ranks
def test_compile_leaves_the_exchange_eager(world):
    plain = make_layer(shared=True)
    layer = spread(plain)
    check_against_one_process(layer, plain, batches((7, 4)), torch.compile(layer, backend="aot_eager"))


@two_ranks
def test_frozen_experts_and_a_rank_whose_input_needs_no_gradient(world):
    plain = make_layer()
    plain.experts.requires_grad_(False)
    layer, xs = spread(plain), [torch.randn(5, WIDTH, requires_grad=True), torch.empty(0, WIDTH)]
    cases.loss_of(*layer(xs[dist.get_rank()])).backward()
    cases.backward_in_one_process(plain, xs)
    dist.all_reduce(layer.router.weight.grad)
    cases.assert_close(layer.router.weight.grad / 2, plain.router.weight.grad)
    assert layer.experts.w_up.grad is None


def test_autocast_sends_bf16_and_keeps_fp32_gradients(world):
    plain = mk.Experts(8, WIDTH, 8)
    layer, xs = ExpertParallel(plain), batches([32] * world)
    routings = [mk.route(torch.randn(32, 8), 3) for _ in xs]

    def run(function, ranks, dtype, w_up, w_down):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=dtype != torch.float64):
            ys = {rank: function(xs[rank].to(dtype), routings[rank]) for rank in ranks}
        loss = sum(y.double().square().sum() for y in ys.values()) / len(ys)
        return ys[dist.get_rank()], *map(cases.whole, torch.autograd.grad(loss, (w_up, w_down)))

    def reference(dtype):
        w_up, w_down = (w.detach().to(dtype).requires_grad_() for w in (plain.w_up, plain.w_down))

        def function(x, routing):
            plan = routing.plan
            return fused_experts(x, routing.weights, w_up, w_down, plan.offsets, plan.row_of_slot, plan.slot_of_row)

        return run(function, range(world), dtype, w_up, w_down)

    with cases.exchanges() as spy:
        call = lambda x, routing: layer(x, routing.experts, routing.weights, routing.plan)  # noqa: E731
        actual = run(call, [dist.get_rank()], torch.float32, layer.w_up, layer.w_down)
    assert spy.call_args_list[1].args[1].dtype == torch.bfloat16
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, torch.float32, torch.float32]
    for results in zip(actual, reference(torch.float32), reference(torch.float64), strict=True):
        assert_within_rule(*results, dtype=torch.bfloat16)


@four_ranks
@pytest.mark.parametrize("same_seed", [False, True])
def test_meta_device_set_up(world, same_seed):
    with torch.device("meta"):
        layer = make_layer(4)
        layer.experts = ExpertParallel(layer.experts, init_device_mesh("cpu", (2, 2)))
    assert layer.experts.w_up.is_meta
    torch.manual_seed(0 if same_seed else dist.get_rank())
    layer.to_empty(device="cpu").experts.reset_parameters()

    w_up = layer.experts.w_up.full_tensor()
    first_row = w_up.clone()
    dist.broadcast(first_row, 0)
    assert torch.equal(w_up, first_row) and len(w_up.flatten(1).unique(dim=0)) == 4
    assert 0.9 < w_up.abs().max() * WIDTH**0.5 <= 1 and not layer.experts.b_up.full_tensor().any()

    torch.manual_seed(0)
    plain = make_layer(4)
    layer.load_state_dict(plain.state_dict())
    check_against_one_process(layer, plain, batches((3, 4, 5, 6)))


@four_ranks
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_copies_the_first_ranks_share_and_leaves_the_original(world, shape):
    first = mk.Experts(8, WIDTH, 8)
    torch.manual_seed(dist.get_rank())
    mine = mk.Experts(8, WIDTH, 8)
    before = mine.w_up.clone()
    layer = copy.deepcopy(ExpertParallel(mine, init_device_mesh("cpu", shape)))
    assert torch.equal(layer.w_up.full_tensor(), first.w_up) and torch.equal(mine.w_up, before)
    assert layer.w_up.to_local().untyped_storage().nbytes() == first.w_up.nbytes // shape[-1]


@two_ranks
def test_bad_input_is_refused_before_anything_is_sent(world):
    plain = mk.Experts(4, WIDTH, 8)
    layer = ExpertParallel(plain, max_tokens=4)
    x, experts, weights = torch.randn(4, WIDTH), torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 2)
    refused = {
        "group must divide the number of experts, 3, got 2": lambda: ExpertParallel(mk.Experts(3, WIDTH, 8)),
        "experts must be a plain Experts": lambda: ExpertParallel(layer),
        "group must be a DeviceMesh or a ProcessGroup": lambda: ExpertParallel(plain, [0, 1]),
        "experts must not be float8": lambda: ExpertParallel(mk.Experts(4, 16, 16).quantize_fp8_()),
        "max_tokens must be positive": lambda: ExpertParallel(plain, max_tokens=0),
        "x must have shape": lambda: layer(x[:, :3], experts, weights),
        "experts must be int32 or int64": lambda: layer(x, weights, weights),
        "weights must have shape": lambda: layer(x, experts, weights[:, :1]),
        "plan must be made for 4 experts": lambda: layer(x, experts, weights, mk.make_plan(experts, 2)),
        "at most max_tokens = 4": lambda: layer(x.repeat(2, 1), experts.repeat(2, 1), weights.repeat(2, 1)),
    }
    for message, call in refused.items():
        with cases.exchanges() as spy, pytest.raises((TypeError, ValueError), match=message):
            call()
        spy.assert_not_called()
    cases.assert_close(layer(x, experts, weights), plain(x, experts, weights))
