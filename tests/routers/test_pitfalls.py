"""Faults that users have met in other routers."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moe_kernels as mk
from moe_kernels import routers
from tests.routers.support import STATEFUL, each_policy, train_step

LN3, LN9 = math.log(3), math.log(9)


def layer_of(router, device, **settings):
    return mk.MoE(router, mk.Experts(router.num_experts, router.hidden_size, 8), **settings).to(device)


def apply_experts(experts, x, routing):
    return experts(x, routing.experts, routing.weights, routing.plan)


def test_a_nan_row_harms_no_other(device):
    logits, x = torch.randn(4, 8, device=device), torch.randn(4, 8, device=device)
    experts, clean = mk.Experts(8, 8, 8).to(device), mk.route(logits.clone(), 2)
    logits[1], logits[2, 3] = math.nan, math.nan
    routing = mk.route(logits, 2)
    assert all(0 <= a < 8 and 0 <= b < 8 and a != b for a, b in routing.experts.tolist())
    assert torch.equal(routing.weights[::3], clean.weights[::3])
    torch.testing.assert_close(apply_experts(experts, x, routing)[::3], apply_experts(experts, x, clean)[::3])


def test_ties_go_to_the_lowest_id(device):
    def choices(logits, k, **settings):
        return mk.route(logits.to(device), k, **settings).choices[0].tolist()

    assert choices(torch.tensor([[1.0, 3, 3, 3]]), 2) == [1, 2]
    assert choices(torch.zeros(1, 384).bfloat16(), 8) == list(range(8))
    assert choices(torch.tensor([[-0.0, 0.0, -0.0]]), 2) == [0, 1]
    assert choices(torch.tensor([[1.0, 2, 2, 1]]), 2, expert_groups=2, groups_kept=1) == [1, 0]


def test_the_last_bit_of_a_logit_decides(device):
    logits = torch.ones(1, 300)
    logits[0, 299] = logits[0, 0].nextafter(torch.tensor(2.0))
    assert mk.route(logits.to(device), 2).choices.tolist() == [[299, 0]]


def test_closed_groups_stay_closed_under_a_negative_bias(device):
    bias = torch.tensor([-1, -1.1, -2, -2], device=device)
    routing = mk.route(torch.zeros(1, 4, device=device), 2, score="sigmoid", bias=bias, expert_groups=2, groups_kept=1)
    assert (routing.experts.tolist(), routing.weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])


@pytest.mark.parametrize(("top", "expected"), [(2, [2, 3]), (None, [2, 3]), (1, [0, 1])])
def test_groups_rank_by_sum_or_by_maximum(device, top, expected):
    logits = torch.tensor([[0.9, 0.1, 0.6, 0.6]], device=device).logit()
    assert mk.route(logits, 2, score="sigmoid", expert_groups=2, groups_kept=1, group_top=top).experts.tolist() == [
        expected
    ]


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("normalize", ["before_drop", "after_drop"])
def test_vanishing_scores_stay_finite(device, score, normalize):
    logits, x = torch.full((3, 4), -200.0, device=device, requires_grad=True), torch.randn(3, 8, device=device)
    routing = mk.route(logits, 2, score=score, normalize=normalize, balance_coef=1.0, entropy_coef=1.0)
    y = apply_experts(mk.Experts(4, 8, 8).to(device), x, routing)
    (65536 * (y.sum() + routing.aux_loss)).backward()
    assert all(tensor.isfinite().all() for tensor in (routing.weights, y, logits.grad))


@pytest.mark.parametrize("num_experts", [1, 3, 60, 160, 288, 1024, 1025, 4096])
def test_the_last_expert_can_win(device, num_experts):
    logits, x = torch.randn(5, num_experts).index_fill(1, torch.tensor(num_experts - 1), 9), torch.randn(5, 8)
    for k in (1, min(num_experts, 10)):
        routing, expected = mk.route(logits.to(device), k), logits.topk(k).indices
        assert routing.experts[:, 0].tolist() == [num_experts - 1] * 5
        assert routing.experts.tolist() == expected.tolist()
        assert routing.counts.tolist() == expected.flatten().bincount().tolist()
        assert torch.equal(
            mk.permute(x.to(device), routing.plan).cpu(), x[expected.flatten().argsort(stable=True) // k]
        )
    with pytest.raises(RuntimeError, match=f"k must be from 1 to the number of experts, {num_experts}"):
        mk.route(logits.to(device), num_experts + 1)


@pytest.mark.parametrize("capacity", [{}, {"capacity": 1}, {"capacity": 1, "reroute": 1, "priority": "weight"}])
@pytest.mark.parametrize(("normalize", "weight"), [("none", 0.625), ("before_drop", 1.25), ("after_drop", 1.25)])
def test_the_scale_applies_once_and_not_to_the_shared_expert(device, capacity, normalize, weight):
    router = routers.Router(8, 4, k=2, scale=2.5, normalize=normalize, **capacity)
    torch.nn.init.zeros_(router.weight)
    layer, x = layer_of(router, device, shared=torch.nn.Linear(8, 8)), torch.randn(1, 8, device=device)
    routing = router(x)
    assert routing.weights.tolist() == [[weight] * 2]
    unweighted = layer.experts(x, routing.experts, torch.ones_like(routing.weights))
    torch.testing.assert_close(layer(x)[0], weight * unweighted + layer.shared(x))


def test_top_1_keeps_its_probability(device):
    logits = torch.tensor([[LN3, 0], [0, LN3]], device=device, requires_grad=True)
    assert mk.route(logits, 1, normalize="before_drop").weights.tolist() == [[1], [1]]
    for routing in (mk.route(logits, 1), routers.SwitchRouter(1, 2).route(logits)):
        torch.testing.assert_close(routing.weights.cpu(), torch.full((2, 1), 0.75))
        assert torch.autograd.grad(routing.weights.sum(), logits)[0][0, 0].item() == pytest.approx(0.75 * 0.25)


@pytest.mark.parametrize("priority", ["choice", "token", "prefix", "weight", "random", "confidence"])
@pytest.mark.parametrize(("tokens", "num_experts", "k", "factor"), [(4, 2, 2, 4), (1, 64, 1, 1)])
def test_capacity_rounds_up_and_may_exceed_the_tokens(device, priority, tokens, num_experts, k, factor):
    router = routers.Router(8, num_experts, k=k, capacity_factor=factor, priority=priority, device=device)
    assert (router(torch.randn(tokens, 8, device=device)).experts >= 0).all()


def test_padding_takes_no_slot_count_or_loss(device):
    logits = torch.randn(6, 4, device=device) + torch.tensor([9, 0, 0, 0], device=device)
    routing, alone = mk.route(logits, 1, capacity=3, mask=torch.arange(6, device=device) >= 3), mk.route(logits[3:], 1)
    assert routing.experts.flatten().tolist() == [-1, -1, -1, 0, 0, 0]
    assert routing.counts.tolist() == [3, 0, 0, 0]
    torch.testing.assert_close((routing.balance_loss, routing.z_loss), (alone.balance_loss, alone.z_loss))
    nothing = mk.route(logits, 1, capacity=3, mask=torch.zeros(6, dtype=torch.bool, device=device))
    assert (nothing.balance_loss.item(), nothing.z_loss.item()) == (0, 0)


@pytest.mark.parametrize("none", [-1, 2])
def test_a_dropped_slot_adds_nothing(device, none):
    ids = torch.tensor([[0, none], [none, none]], device=device)
    experts, plan = mk.Experts(2, 8, 8).to(device), mk.make_plan(ids, 2)
    x, weights = (
        torch.randn(2, 8, device=device).requires_grad_(),
        torch.full((2, 2), 0.5, device=device).requires_grad_(),
    )
    for y in (experts(x, ids, weights), mk.unpermute(mk.permute(x, plan), plan, weights)):
        grad_x, grad_weights = torch.autograd.grad(y.sum(), (x, weights))
        assert (grad_weights != 0).tolist() == [[True, False], [False, False]]
        assert y.any(1).tolist() == grad_x.any(1).tolist() == [True, False]


def test_opposite_layers_do_not_cancel(device):
    first, second = (torch.tensor([row] * 4, device=device) for row in ([LN9, 0], [0, LN9]))
    losses = [mk.route(logits, 1).balance_loss.item() for logits in (first, second, torch.cat([first, second]))]
    assert losses == pytest.approx([1.8, 1.8, 1.0])


def test_the_raw_logits_come_back(device):
    logits = torch.tensor([[[LN9, 0]]], device=device)
    routing = routers.MixtralRouter(1, 2, k=1).route(logits)
    assert torch.equal(routing.logits, logits[0])
    assert routing.balance_loss.item() == pytest.approx(1.8)


def router_gradient(layer, x, factors, call=lambda layer, x: layer(x)):
    layer.zero_grad()
    for factor in factors:
        y, aux_loss = call(layer, x)
        (factor * (y.square().mean() + aux_loss)).backward()
    return layer.router.weight.grad.clone(), aux_loss.detach()


def test_the_loss_scales_with_the_rest(device):
    layer, x = layer_of(routers.JetMoERouter(8, 4, balance_coef=1.0), device), torch.randn(9, 8, device=device)
    plain = router_gradient(layer, x, [1])[0]
    torch.testing.assert_close(router_gradient(layer, x, [1 / 4] * 4)[0], plain)
    torch.testing.assert_close(router_gradient(layer, x, [1024])[0] / 1024, plain)


@each_policy(["Switch", *STATEFUL])
def test_an_unread_loss_is_not_kept(device, policy):
    layer, x = layer_of(policy(8, 4), device), torch.randn(9, 8, device=device)
    other = copy.deepcopy(layer).eval()
    expected, losses = other(x)[1], []
    with mk.RoutingStats(layer):
        for _ in range(100 if device == "cpu" else 5):
            y, aux_loss = layer(x)
            y.sum().backward()
            mk.update_routers(layer)
            losses.append(weakref.ref(aux_loss))
    del y, aux_loss
    gc.collect()
    assert not any(loss() is not None for loss in losses)
    assert other(x)[1] == expected
    assert not any(total.any() for total in other.router.pending.values())


def test_device_memory_stays_flat(cuda):
    layer, x = layer_of(routers.DeepSeekV3Router(8, 4), cuda), torch.randn(9, 8, device=cuda)
    used = []
    for _ in range(10):
        layer(x)[0].sum().backward()
        mk.update_routers(layer)
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]


@each_policy([*STATEFUL, "Switch", "GShard", "DeepSpeed", "DeepSeekV2"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(device, policy, reentrant):
    """Not the gradients of a router that draws noise, and not what a router counts."""
    plain, x = layer_of(policy(8, 4, k=2), device), torch.randn(2, 4, 8, device=device, requires_grad=True)
    results = []
    for layer, call in [
        (copy.deepcopy(plain), lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)),
        (plain, lambda layer, x: layer(x)),
    ]:
        torch.manual_seed(1)
        before = copy.deepcopy(list(layer.buffers()))
        with mk.RoutingStats(layer) as stats:
            gradient = router_gradient(layer, x, [1, 1], call)
        pending = copy.deepcopy(layer.router.pending)
        assert pending.get("counts", torch.tensor(2 * 16)).sum() == 2 * 16
        torch.testing.assert_close(list(layer.buffers()), before, rtol=0, atol=0)
        mk.update_routers(layer)
        results.append((gradient, pending, list(layer.buffers()), stats.summary()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_policy(STATEFUL)
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "compiled"])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_the_router_alone_with_batches_in_flight(policy, how, in_flight):
    """A recomputation sees counts that the forward pass did not: the other batches', and its own."""

    def run(wrap):
        router = copy.deepcopy(plain)
        loss_of = wrap(lambda x: (routing := router(x)).aux_loss + routing.weights.square().sum() / 1000)
        for some in batches.split(in_flight):
            for loss in [loss_of(x) for x in some]:
                loss.backward()
        return router.weight.grad * 1000, router.pending

    plain, batches = policy(8, 4, k=2), torch.randn(3, 12, 8, requires_grad=True)
    torch.compiler.reset()
    wrap = {
        "reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=True),
        "non-reentrant": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        "compiled": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    }
    torch.testing.assert_close(run(wrap[how]), run(lambda f: f))


def saved_and_loaded(router, assign):
    file = io.BytesIO()
    torch.save(router.state_dict(), file)
    file.seek(0)
    fresh = routers.LossFreeRouter(1, 2, k=1, device="meta" if assign else router.bias.device, dtype=torch.bfloat16)
    fresh.load_state_dict(torch.load(file), assign=assign)
    return fresh


@pytest.mark.parametrize(
    "convert",
    [
        lambda router: router.to(torch.bfloat16),
        lambda router: torch.nn.Sequential(router).half()[0],
        lambda router: router.double().type(torch.bfloat16).to(router.bias.device),
        lambda router: saved_and_loaded(router, assign=False),
        lambda router: saved_and_loaded(router, assign=True),
    ],
)
def test_the_bias_stays_fp32(device, convert):
    router, bias = routers.LossFreeRouter(1, 2, k=1, device=device), torch.tensor([7.0, 7.01], device=device)
    router.bias.copy_(bias)
    router = convert(router)
    torch.testing.assert_close(router.bias, bias, rtol=0, atol=0)
    assert train_step(router, torch.zeros(1, 2)).experts.item() == 1
    mk.update_routers(router)
    assert router.bias.tolist() == pytest.approx([7.001, 7.009], abs=1e-6)


@pytest.mark.parametrize("reentrant", [True, False])
def test_replay_undoes_a_tie_that_flips_on_recomputation(device, reentrant):
    experts, x = mk.Experts(3, 8, 8).to(device), torch.randn(4, 8, device=device)

    def gradient(nudges, replay):
        made = []

        def block(logits):
            nudged = logits + torch.tensor([0, nudges[len(made)], 0], device=device)
            routing = mk.route(nudged, 1, choices=made[0] if made and replay else None)
            made.append(routing.choices)
            return apply_experts(experts, x, routing)

        logits = torch.tensor([[1.0, 1.0, 0.0]] * 4, device=device, requires_grad=True)
        checkpoint(block, logits, use_reentrant=reentrant).sum().backward()
        return logits.grad

    steady = gradient([1e-6, 1e-6], replay=False)
    assert not torch.allclose(gradient([1e-6, -1e-6], replay=False), steady)
    torch.testing.assert_close(gradient([1e-6, -1e-6], replay=True), steady)
