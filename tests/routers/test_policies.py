"""The policies that have no recorded case, against plain loops in float64, and what holds for every policy."""

import math

import pytest
import torch

import moe_kernels as mk
from moe_kernels import routers
from tests.routers.support import POLICIES, each_policy, loss_of, skewed, trace, train_step


def best_first(row):
    return sorted(range(len(row)), key=lambda expert: -row[expert].item())


def assert_same_loss(actual, logits, expected, exact_logits):
    torch.testing.assert_close(actual.item(), expected.item(), rtol=1e-5, atol=0)
    (grad,), (exact,) = torch.autograd.grad(actual, logits), torch.autograd.grad(expected, exact_logits)
    torch.testing.assert_close(grad.cpu().double(), exact, rtol=0, atol=1e-5 * exact.abs().max().item())


def leaves(logits, device):
    return logits.clone().to(device).requires_grad_(), logits.double().requires_grad_()


@each_policy()
@pytest.mark.parametrize("training", [True, False])
def test_invariants(device, policy, training):
    router = policy(8, 16, device=device).train(training)
    mask = torch.rand(3, 20, device=device) < 0.8
    routing = router.route(skewed(3, 20, 16).to(device), mask)
    experts, weights, real = routing.experts.cpu(), routing.weights.cpu(), mask.flatten().cpu()
    taken = torch.nn.functional.one_hot(experts.long() + 1, 17)[..., 1:].sum(1)
    assert taken.max() == 1
    assert not taken[~real].any()
    assert torch.equal(weights > 0, experts >= 0)
    assert routing.plan.offsets.diff().tolist() == taken.sum(0).tolist()
    assert routing.counts.sum() == (routing.choices >= 0).sum()
    assert routing.aux_loss.isfinite()
    group_size = 20 if router.capacity_group_size else 60
    if router.slots(group_size) is None:
        assert torch.equal(routing.experts, routing.choices)
    elif policy is not routers.DeepSeekV2Router:  # whose capacity is each device's
        assert taken.view(-1, group_size, 16).sum(1).max() <= router.slots(group_size)


@each_policy()
def test_defaults_suit_any_number_of_experts(policy):
    for num_experts in (1, 2, 3, 6, 8, 60, 160, 257):
        router = policy(4, num_experts)
        routing = router(torch.randn(2, 5, 4))
        loss_of(routing).backward()
        mk.update_routers(router)
        assert routing.plan.offsets[-1] > 0
        assert all(tensor.isfinite().all() for tensor in (router.weight.grad, *router.buffers()))


@each_policy()
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (0, 3, 8)])
def test_no_tokens(device, policy, shape):
    router = policy(8, 16, device=device)
    before = [buffer.clone() for buffer in router.buffers()]
    routing = router(torch.zeros(shape, device=device))
    loss_of(routing).backward()
    mk.update_routers(router)
    assert routing.aux_loss == 0
    assert not router.weight.grad.any()
    torch.testing.assert_close(list(router.buffers()), before, rtol=0, atol=0)


@each_policy()
def test_evaluation_draws_nothing_and_counts_nothing(policy):
    router, x = policy(8, 16).eval(), torch.randn(2, 30, 8)
    state = torch.get_rng_state()
    loss_of(router(x)).backward()
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(total.any() for total in router.pending.values())


@pytest.mark.parametrize("name", ["Switch", "Mixtral", "DeepSeekV3", "OpenMoE", "Skywork", "TopP", "Quantile"])
def test_causal_policies_ignore_later_tokens(device, name):
    router, logits = POLICIES[name](8, 8, device=device), skewed(1, 64, 8).to(device)
    changed = torch.cat([logits[:, :40], 3 * logits[:, :24].flip(2)], dim=1)
    assert torch.equal(router.route(logits).weights[:40], router.route(changed).weights[:40])


@pytest.mark.parametrize(("factor", "tokens", "slots"), [(1.1, 400, 55), (1.1, 401, 56), (1 / 3, 48, 2), (1.0, 1, 1)])
def test_capacity_is_exact_in_decimals(factor, tokens, slots):
    assert routers.SwitchRouter(1, 8, capacity_factor=factor).slots(tokens) == slots


def test_st_moe_has_more_room_in_evaluation():
    router = routers.STMoERouter(1, 8)
    assert (router.slots(64), router.eval().slots(64)) == (1.25 * 64 / 8, 2 * 64 / 8)
    router.eval_capacity_factor = math.inf
    assert router.slots(64) is None


@pytest.mark.parametrize(
    ("policy", "settings", "slots"),
    [
        (routers.MixtralRouter, {"eval_capacity_factor": 2.0}, (None, 32)),
        (routers.MixtralRouter, {"capacity": 5, "eval_capacity_factor": 2.0}, (5, 32)),
        (routers.DeepSeekV2Router, {"capacity": 5}, (5, None)),
        (routers.STMoERouter, {"capacity": 5}, (5, 5)),
    ],
)
def test_the_evaluation_factor_replaces_any_capacity(policy, settings, slots):
    router = policy(1, 8, **settings)
    assert (router.slots(64), router.eval().slots(64)) == slots


@pytest.mark.parametrize("priority", ["choice", "token", "prefix", "weight", "random", "confidence"])
@pytest.mark.parametrize("name", routers.__all__)
def test_every_policy_takes_every_priority(name, priority):
    router = getattr(routers, name)(4, 8, priority=priority, capacity=3)
    experts = router(torch.randn(1, 40, 4)).experts
    assert 0 < (experts >= 0).sum() <= 8 * 3


def test_jitter_multiplies_the_input(dtype):
    router = routers.SwitchRouter(4, 4, dtype=dtype)
    router.weight.data.copy_(torch.eye(4))
    logits = router.logits(torch.full((2000, 4), 2.0, dtype=dtype))
    assert [logits.min().item(), logits.max().item()] == pytest.approx([1.98, 2.02], abs=1e-4)
    assert logits.std().item() == pytest.approx(0.04 / 12**0.5, rel=0.05)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_rerouting(device, k):
    logits, rounds = skewed(48, 8), 4
    settings = {"k": k, "priority": "choice", "selection": "top_k"}
    router = routers.DeepSpeedRouter(1, 8, reroute=rounds - k, **settings)
    scores, room, placed = logits.double().softmax(1), [router.slots(48)] * 8, [[] for _ in logits]
    for rank in range(rounds):
        for token, own in enumerate(placed):
            expert = best_first(logits[token])[rank]
            if len(own) < k and room[expert]:
                room[expert] -= 1
                own.append(expert)

    routing = router.route(logits.to(device))
    for token, own in enumerate(placed):
        actual = dict(zip(routing.experts[token].tolist(), routing.weights[token].tolist(), strict=True))
        actual.pop(-1, None)
        total = 1 if k == 1 else scores[token, own].sum()
        assert actual == pytest.approx({expert: (scores[token, expert] / total).item() for expert in own})
    dropping = routers.DeepSpeedRouter(1, 8, **settings).route(logits.to(device))
    assert routing.plan.offsets[-1] > dropping.plan.offsets[-1]
    assert routing.balance_loss == dropping.balance_loss


@pytest.mark.parametrize("priority", ["choice", "token", "prefix", "weight", "random", "confidence"])
def test_rerouting_only_fills_what_dropping_left_empty(device, priority):
    logits, noise = skewed(120, 10).to(device), torch.rand(120, 3, device=device)
    settings = {"capacity": 12, "capacity_group_size": 40, "priority": priority, "noise": noise}
    previous = mk.route(logits, 3, **settings).experts
    for rounds in (1, 3, 7):
        experts = mk.route(logits, 3, reroute=rounds, **settings).experts
        assert torch.equal(experts[previous >= 0], previous[previous >= 0])
        taken = torch.nn.functional.one_hot(experts.cpu().long() + 1, 11)[..., 1:].sum(1)
        assert taken.max() == 1
        assert taken.view(3, 40, 10).sum(1).max() == 12
        previous = experts


def device_losses(scores, choices, loaded, devices, reach):
    """Expert, device and communication loss of one sequence. `loaded` is what the first two count."""
    (tokens, experts), size = scores.shape, scores.shape[1] // devices
    f = [experts / (len(loaded[0]) * tokens) * sum(expert in row for row in loaded) for expert in range(experts)]
    shares = scores.mean(0)
    losses = [sum(f[expert] * shares[expert] for expert in range(experts)), 0, 0]
    for device in range(devices):
        own = range(device * size, (device + 1) * size)
        share = sum(shares[expert] for expert in own)
        losses[1] += sum(f[expert] for expert in own) / size * share
        losses[2] += devices / (reach * tokens) * sum(any(expert in own for expert in row) for row in choices) * share
    return torch.stack(losses)


def test_deepseek_v2(device):
    logits, exact = leaves(skewed(3, 14, 32), device)
    router = routers.DeepSeekV2Router(1, 32, exempt_share=0.0)
    routing, scores = router.route(logits), exact.softmax(2)

    choices, loss = [], 0
    for sequence in scores:
        limited = []
        for row in sequence:
            open_devices = best_first(row.view(8, 4).amax(1))[:3]
            limited.append([expert for expert in best_first(row) if expert // 4 in open_devices][:6])
        losses = device_losses(sequence, limited, [best_first(row)[:6] for row in sequence], 8, 3)
        loss = loss + losses @ torch.tensor([0.003, 0.05, 0.02], dtype=torch.float64) / 3
        choices += limited
    assert routing.choices.tolist() == choices
    assert_same_loss(routing.aux_loss, logits, loss, exact)

    room, flat = [math.ceil(42 * 6 / 8)] * 8, scores.flatten(0, 1)
    for _, token, j in sorted((-flat[t, e].item(), t, j) for t in range(42) for j, e in enumerate(choices[t])):
        room[choices[token][j] // 4] -= 1
        if room[choices[token][j] // 4] < 0:
            choices[token][j] = -1
    assert min(room) < 0
    assert routing.experts.tolist() == choices
    assert (router.eval().route(logits).experts >= 0).all()


def test_deepseek_v2_exempts_whole_sequences(device):
    router = routers.DeepSeekV2Router(1, 16, k=1)
    logits = torch.tensor([5.0] + [0.0] * 15, device=device).expand(400, 3, 16)
    kept = (router.route(logits, capacity=0).experts >= 0).view(400, 3)
    assert torch.equal(kept.all(1), kept.any(1))
    assert kept.float().mean().item() == pytest.approx(0.1, abs=0.05)


def test_multi_objective(device):
    logits, exact = leaves(skewed(40, 12), device)
    router = routers.MultiObjectiveRouter(1, 12, k=3, expert_groups=4, device_coef=0.5, communication_coef=0.25)
    choices = [best_first(row)[:3] for row in exact]
    loss = device_losses(exact.softmax(1), choices, choices, 4, 3) @ torch.tensor(
        [0.01, 0.5, 0.25], dtype=torch.float64
    )
    routing = router.route(logits)
    assert_same_loss(routing.aux_loss, logits, loss, exact)
    assert routing.plan.offsets.diff().max() == math.ceil(1.25 * 40 * 3 / 12)


def test_skywork_weights_and_loss(device):
    logits, exact = leaves(4 * skewed(30, 16), device)
    routing = routers.SkyworkRouter(1, 16, logit_std=2.0, z_coef=1e-5, device=device).route(logits)
    scores = torch.stack([(2 * (row - row.mean()) / row.std()).softmax(0) for row in exact])
    top = scores.topk(2)
    assert routing.experts.tolist() == top.indices.tolist()
    torch.testing.assert_close(routing.weights.cpu(), (top.values / top.values.sum(1, keepdim=True)).float())
    loss = 0.01 * (1 / 16 - scores.mean(0)).square().sum() + 1e-5 * exact.logsumexp(1).square().mean()
    assert_same_loss(routing.aux_loss, logits, loss, exact)


@pytest.mark.parametrize("settings", [{}, {"capacity_factor": 1.25}])
def test_skywork_coefficient_follows_the_drop_rate(device, settings):
    router, coef = routers.SkyworkRouter(1, 8, momentum=0.5, device=device, **settings), 0.01
    for skew in (0.0, 0.1, 3.0, 0.0):
        dropped = 0
        for _ in range(2):
            counts = train_step(router, torch.randn(64, 8) + skew * torch.arange(8)).counts
            dropped += sum(max(count - 20, 0) for count in counts.tolist())
        mk.update_routers(router)
        coef = 0.5 * coef + 0.5 * min(0.2 * dropped / 256, 0.01)
        assert router.coef.item() == pytest.approx(coef)


def test_prefix_cap(device):
    logits, router = skewed(2, 50, 6), routers.OpenMoERouter(1, 6)
    capacity, expected = math.ceil(1.25 * 2 * 50 / 6), []
    for sequence in logits:
        held = [0] * 6
        for position, row in enumerate(sequence, 1):
            limit = min(capacity, math.ceil(capacity * position / 50) + 4)
            expected.append([expert if held[expert] < limit else -1 for expert in best_first(row)[:2]])
            held = [count + (expert in expected[-1]) for expert, count in enumerate(held)]
    assert router.route(logits.to(device)).experts.tolist() == expected


def test_prefix_cap_does_not_starve_the_end_of_real_sequences(device):
    def quarters(**settings):
        routing = routers.OpenMoERouter(1, 32, k=8, **settings).route(trace(11)[0].to(device))
        return (routing.experts < 0).view(4, 4, -1).float().mean((0, 2))

    capped, plain = quarters(), quarters(priority="token")
    assert capped.max() - capped.min() < 0.05
    assert plain[3] - plain[0] > 0.4


def test_top_p(device):
    logits, exact = leaves(2 * skewed(40, 12), device)
    routing, scores = routers.TopPRouter(1, 12, k=4, top_p=0.7, entropy_coef=0.1).route(logits), exact.softmax(1)
    choices = []
    for row in scores:
        choices.append([])
        for expert in best_first(row)[:4]:
            if row[choices[-1]].sum() < 0.7:
                choices[-1].append(expert)
    assert {len(row) for row in choices} == {1, 2, 3, 4}
    assert routing.experts.tolist() == [row + [-1] * (4 - len(row)) for row in choices]
    counts = torch.tensor(sum(choices, [])).bincount(minlength=12).double()
    loss = 0.01 * 12 * (counts / counts.sum()) @ scores.mean(0) - 0.1 * (scores * scores.log()).sum(1).mean()
    assert_same_loss(routing.aux_loss, logits, loss, exact)


def test_expert_choice(device):
    logits, exact = leaves(skewed(2, 24, 6), device)
    routing = routers.ExpertChoiceRouter(1, 6, capacity_group_size="sequence").route(logits)
    scores, taken = exact.softmax(2), torch.zeros(2, 24, 6)
    for sequence in range(2):
        for expert in range(6):
            taken[sequence, best_first(scores[sequence, :, expert])[:8], expert] = 1
    combine = logits.new_zeros(48, 7).scatter(1, routing.experts.long() + 1, routing.weights)[:, 1:]
    assert torch.equal(combine.cpu() > 0, taken.view(48, 6) > 0)
    assert (routing.counts.tolist(), routing.plan.num_rows) == ([16] * 6, 96)
    assert_same_loss(combine.square().sum(), logits, (scores * taken).square().sum(), exact)


def test_hardware_aware_bias_moves_work_off_a_slow_device(device):
    router = routers.HardwareAwareRouter(1, 8, num_devices=2, bias_rate=0.01, device=device)
    logits, seconds_a_row = torch.randn(256, 8), torch.tensor([3.0, 1.0], device=device)
    for _ in range(30):
        load = train_step(router, logits).counts.view(2, 4).sum(1)
        router.record_cost(load * seconds_a_row)
        mk.update_routers(router)
    assert (load[1] / load[0]).item() == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(
    ("cost", "signs"),
    [(None, [-1, 1, 0, 0]), ([0.4, 0.4], [-1, 1, 0, 0]), ([1, 9], [1, 1, -1, -1]), ([9, 1], [-1, 1, 1, 1])],
)
def test_hardware_aware_step(device, cost, signs):
    router = routers.HardwareAwareRouter(1, 4, k=1, num_devices=2, device=device)
    train_step(router, torch.eye(4)[[0, 0, 0, 1, 2, 2, 3, 3]])
    if cost:
        router.record_cost(cost)
    mk.update_routers(router)
    assert router.bias.tolist() == pytest.approx([0.001 * sign for sign in signs])


def test_quantile_bias_is_within_a_bin_of_the_exact_quantile(device):
    router, logits = routers.QuantileRouter(1, 8, k=3, device=device), skewed(3, 67, 8)
    for micro_batch in logits:
        train_step(router, micro_batch)
    mk.update_routers(router)
    scores = logits.flatten(0, 1).sigmoid()
    exact = (scores.topk(4).values[:, 3:] - scores).kthvalue(math.ceil(201 * 3 / 8), dim=0).values
    torch.testing.assert_close(router.bias.cpu(), exact - exact.mean(), rtol=0, atol=2 * 0.002)


def test_the_bias_counts_choices_before_drops(device):
    router = routers.LossFreeRouter(1, 3, k=1, capacity=1, device=device)
    train_step(router, torch.eye(3)[[0, 0, 0, 1, 1, 2]])
    mk.update_routers(router)
    assert router.bias.tolist() == pytest.approx([-0.001, 0, 0.001])


def test_global_batch_loss_starts_afresh_each_step(device):
    router = routers.GlobalBatchRouter(1, 2, k=1, device=device)
    left, right = (torch.tensor([[9.0, 1.0]]).log().roll(shift, 1) for shift in (0, 1))
    losses = [train_step(router, logits).aux_loss.item() for logits in (left, right)]
    mk.update_routers(router)
    assert [*losses, train_step(router, right).aux_loss.item()] == pytest.approx([0.018, 0.01, 0.018])


@each_policy()
def test_replay_repeats_a_routing(policy):
    router, x = policy(8, 16).eval(), torch.randn(2, 12, 8)
    first = router(x)
    again = router(x, choices=first.choices)
    assert torch.equal(again.experts, first.experts)
    assert torch.equal(again.weights, first.weights)


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (routers.MixtralRouter, {"k": 9}, "k must be from 1 to the number of experts, 8, got 9"),
        (routers.MixtralRouter, {"capacity_facter": 1.0}, "capacity_facter"),
        (routers.MixtralRouter, {"score": "tanh"}, "score must be one of"),
        (routers.SwitchRouter, {"capacity_factor": 0}, "capacity_factor must be positive"),
        (routers.SwitchRouter, {"eval_capacity_factor": -1}, "eval_capacity_factor must be positive"),
        (routers.DeepSeekV2Router, {"priority": "token", "exempt_share": 0.1}, "exempt_share must be"),
        (routers.SwitchRouter, {"jitter": 2}, "jitter must be"),
        (routers.GShardRouter, {"capacity_group_size": "row"}, "capacity_group_size must be"),
        (routers.DeepSeekV3Router, {"expert_groups": 3}, "expert_groups must be a positive divisor"),
        (routers.HardwareAwareRouter, {"num_devices": 3}, "num_devices must divide"),
        (routers.QuantileRouter, {"bins": 0}, "bins must be"),
    ],
)
def test_bad_settings_fail_at_construction(policy, settings, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        policy(4, 8, **settings)


def test_bad_inputs():
    router = routers.HardwareAwareRouter(4, 8)
    with pytest.raises(ValueError, match=r"x must have shape \[..., hidden_size = 4\], got \[2, 5\]"):
        router(torch.zeros(2, 5))
    with pytest.raises(ValueError, match=r"logits must have shape \[..., 8\], got \[2, 4\]"):
        router.route(torch.zeros(2, 4))
    with pytest.raises(ValueError, match=r"mask must have the tokens' shape \[2, 3\], got \[3, 2\]"):
        router(torch.zeros(2, 3, 4), torch.ones(3, 2))
    with pytest.raises(ValueError, match=r"cost must have shape \[8\], got \[2\]"):
        router.record_cost([1, 2])
