import math

import pytest
import torch

import moe_kernels as mk
from moe_kernels.ops.margin_histogram import margin_histogram
from moe_kernels.reference import route as reference
from tests.support import assert_within_rule, simulator_trace

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
PRIORITIES = ["choice", "token", "prefix", "weight", "random", "confidence"]
DIFFERENTIABLE = {0: "weights", 4: "mean_scores", 6: "balance_loss", 7: "z_loss", 8: "aux_loss"}
COEFS = {"balance_coef": 0.3, "z_coef": 0.02, "entropy_coef": 0.1}


def moved(settings, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in settings.items()}


def check_route(device, logits, k, gradients=("weights", "aux_loss"), **settings):
    """Holds every output, and the gradient through each of `gradients`, to the reference."""
    settings = COEFS | settings
    leaves = [leaf.detach().requires_grad_() for leaf in (logits.to(device), logits, logits.double())]
    runs = [torch.ops.moe_kernels.route(leaves[0], k, **moved(settings, device))]
    runs += [reference.route(leaf, k, **settings) for leaf in leaves[1:]]
    for index, (actual, plain, exact) in enumerate(zip(*runs, strict=True)):
        name = DIFFERENTIABLE.get(index, f"output {index}")
        if not exact.is_floating_point():
            torch.testing.assert_close(actual.cpu(), exact, rtol=0, atol=0, msg=lambda text, name=name: name + text)
            continue
        assert_within_rule(actual, plain, exact, name)
        if name in gradients:
            probe = torch.randn(exact.shape)
            grads = [
                torch.autograd.grad(run[index], leaf, probe.to(run[index]), retain_graph=True)[0]
                for run, leaf in zip(runs, leaves, strict=True)
            ]
            assert_within_rule(*grads, f"gradient of {name}")
    return runs[0]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", ["none", "before_drop", "after_drop"])
def test_scores_and_every_gradient(device, dtype, score, normalize):
    logits = (2 * torch.randn(70, 12)).to(dtype)
    check_route(device, logits, 3, DIFFERENTIABLE.values(), score=score, normalize=normalize, scale=2.5)


@pytest.mark.parametrize(
    ("tokens", "num_experts", "k"),
    [
        (1, 2, 2),
        (1, 256, 8),
        (700, 3, 2),
        (2100, 8, 2),
        (67, 32, 32),
        (150, 33, 5),
        (333, 60, 4),
        (45, 160, 6),
        (21, 512, 64),
        (13, 513, 10),
        (9, 1025, 70),
        (11, 4096, 64),
    ],
)
def test_shapes(device, tokens, num_experts, k):
    check_route(device, torch.randn(tokens, num_experts), k, normalize="none")


@pytest.mark.parametrize(
    "settings", [{}, {"capacity": 2}, {"capacity": 2, "capacity_group_size": 4, "loss_group_size": 2}]
)
def test_no_tokens(device, settings):
    outputs = check_route(device, torch.randn(0, 5), 2, **settings)
    assert [loss.item() for loss in outputs[6:9]] == [0, 0, 0]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("num_experts", [7, 100])
def test_standardized_logits(device, score, num_experts):
    logits = 3 * torch.randn(50, num_experts) + 2
    check_route(device, logits, 2, DIFFERENTIABLE.values(), score=score, logit_std=1.5)


def test_standardizing_equal_logits_stays_finite(device):
    logits = torch.ones(2, 4, device=device, requires_grad=True)
    routing = mk.route(logits, 2, logit_std=1.0)
    routing.weights[:, 0].sum().backward()
    assert routing.weights.tolist() == [[0.5, 0.5]] * 2
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("loss_counts", ["top_k", "choices", "first"])
@pytest.mark.parametrize(
    ("num_experts", "k", "groups"),
    [
        (10, 3, {}),
        (12, 3, {"expert_groups": 4}),
        (12, 2, {"expert_groups": 12, "groups_kept": 3}),
        (40, 6, {"expert_groups": 8, "groups_kept": 3, "group_top": 1}),
        (256, 8, {"expert_groups": 8, "groups_kept": 4}),
        (70, 8, {"expert_groups": 7, "groups_kept": 2}),
        (4096, 4, {"expert_groups": 64, "groups_kept": 2}),
    ],
)
def test_bias_and_expert_groups(device, loss_counts, num_experts, k, groups):
    tokens = 6 if num_experts > 1000 else 42
    settings = {"score": "sigmoid", "bias": torch.randn(num_experts) / 3 - 1, "loss_group_size": tokens // 3}
    check_route(device, torch.randn(tokens, num_experts), k, loss_counts=loss_counts, **settings, **groups)


@pytest.mark.parametrize("normalize", ["none", "before_drop", "after_drop"])
@pytest.mark.parametrize(("num_experts", "k"), [(8, 1), (8, 2), (150, 5)])
def test_plain_top_k_has_the_bits_of_the_general_case(device, num_experts, k, normalize):
    """On the CPU it has code of its own, which a mask leaves."""
    logits, settings = torch.randn(300, num_experts), COEFS | {"entropy_coef": 0.0, "normalize": normalize}
    plain = check_route(device, logits, k, ["aux_loss"], **settings)
    general = torch.ops.moe_kernels.route(logits.to(device), k, mask=torch.ones(300, device=device).bool(), **settings)
    assert all(map(torch.equal, plain, general))


@pytest.mark.parametrize(("groups", "tiles"), [(1, 5), (1, 37), (3, 6), (2, 33)])
def test_many_tiles_in_each_loss_group(device, groups, tiles):
    size = 32 * tiles - 5  # a CUDA tile has 32 tokens of so many experts, where the card has room for all the tiles
    settings = {"loss_group_size": size, "expert_groups": 5}
    check_route(device, torch.randn(groups * size, 75) + torch.randn(75), 2, (), **settings)


def test_the_largest_tables_fit(device):
    check_route(device, torch.randn(1, 4096), 2048, expert_groups=1024, groups_kept=1024, capacity=1, reroute=2048)


@pytest.mark.parametrize("top", [1, 2, 3, 4])
def test_a_group_counts_each_of_its_equal_scores(device, top):
    bias = torch.randint(3, (20,)) / 4
    settings = {"score": "sigmoid", "bias": bias, "expert_groups": 5, "groups_kept": 2, "group_top": top}
    check_route(device, torch.randint(2, (40, 20)) * -200.0, 3, (), **settings)


@pytest.mark.parametrize("route_masked", [False, True])
@pytest.mark.parametrize("group_size", [None, 1, 20, 300])
def test_mask_and_loss_groups(device, route_masked, group_size):
    mask = torch.rand(600 if group_size == 300 else 60) < 0.7
    mask[20:40] = False
    settings = {"mask": mask, "route_masked": route_masked, "loss_group_size": group_size}
    check_route(device, torch.randn(len(mask), 6), 2, DIFFERENTIABLE.values(), **settings)


def test_masked_tokens_may_hold_anything(device):
    logits, mask = torch.randn(9, 6), torch.arange(9) % 3 > 0
    logits[0], logits[3], logits[6] = math.nan, math.inf, -math.inf
    check_route(device, logits, 2, DIFFERENTIABLE.values(), mask=mask, capacity=2, normalize="after_drop")


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize("normalize", ["none", "before_drop", "after_drop"])
@pytest.mark.parametrize("reroute", [0, 2, 99])
def test_capacity_and_rerouting(device, priority, normalize, reroute):
    logits = torch.randn(90, 7) + torch.linspace(0, 2, 7)
    settings = {"priority": priority, "normalize": normalize, "reroute": reroute, "noise": torch.rand(90, 3)}
    mask = torch.rand(90) < 0.9
    check_route(
        device, logits, 3, capacity=11, capacity_group_size=30, scale=1.5, mask=mask, prefix_slack=1, **settings
    )


@pytest.mark.parametrize("priority", ["choice", "weight"])
def test_rerouting_across_blocks(device, priority):
    logits = torch.randn(2500, 6) + torch.linspace(0, 2, 6)
    check_route(device, logits, 2, capacity=800, reroute=3, priority=priority)


@pytest.mark.parametrize("priority", ["token", "weight", "confidence"])
def test_pooled_capacity(device, priority):
    settings = {"expert_groups": 4, "groups_kept": 2, "pool_capacity": True, "priority": priority, "reroute": 9}
    if priority != "token":
        settings["exempt"] = torch.arange(64) % 32 < 24
    check_route(device, torch.randn(64, 12) + torch.linspace(0, 2, 12), 3, capacity=40, **settings)


@pytest.mark.parametrize("normalize", ["before_drop", "after_drop"])
@pytest.mark.parametrize("capacity", [None, 14])
def test_random_rejection(device, normalize, capacity):
    settings = {"keep_threshold": 0.5, "noise": torch.rand(50, 3), "normalize": normalize, "capacity": capacity}
    check_route(device, torch.randn(50, 8), 3, reroute=1, **settings)


@pytest.mark.parametrize("selection", ["gumbel", "gumbel_second", "sinkhorn"])
@pytest.mark.parametrize(("tokens", "num_experts", "k"), [(300, 6, 1), (40, 70, 3), (5, 600, 2)])
def test_selections(device, selection, tokens, num_experts, k):
    gumbel = -torch.empty(tokens, num_experts).exponential_().log()
    settings = {"selection": selection, "gumbel": gumbel, "sinkhorn_iterations": 5, "mask": torch.arange(tokens) != 2}
    check_route(device, torch.randn(tokens, num_experts) + torch.randn(num_experts), k, **settings)


def test_sinkhorn_passes_over_nan_tokens(device):
    logits = torch.randn(40, 4, device=device) + torch.arange(4, device=device)
    expected = mk.route(logits[1:], 1, selection="sinkhorn").choices
    logits[0, 1] = math.nan
    assert torch.equal(mk.route(logits, 1, selection="sinkhorn").choices[1:], expected)


def test_drawn_noise_has_the_right_law(device):
    scores = torch.tensor([0.7, 0.2, 0.1])
    logits = scores.log().expand(4000, 3).to(device)
    sampled = mk.route(logits, 1, selection="gumbel").counts.cpu() / 4000
    torch.testing.assert_close(sampled, scores, rtol=0, atol=0.03)
    offered = (mk.route(logits, 2, keep_threshold=0.5).experts >= 0).float().mean(0)
    assert offered.tolist() == pytest.approx([1, 2 / 9 / 0.5], abs=0.03)
    kept = mk.route(logits, 1, capacity=2000, priority="random").experts >= 0
    assert kept.view(4, -1).float().mean(1).tolist() == pytest.approx([0.5] * 4, abs=0.06)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("loss_counts", ["top_k", "choices"])
def test_top_p(device, score, loss_counts):
    outputs = check_route(device, 3 * torch.randn(60, 9), 4, top_p=0.6, score=score, loss_counts=loss_counts)
    assert len((outputs[2] >= 0).sum(1).unique()) > 1


@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
@pytest.mark.parametrize("settings", [{}, {"capacity": 9, "reroute": 2}, {"loss_counts": "first", "normalize": "none"}])
def test_replay_takes_any_ids(device, ids, settings):
    choices = torch.randint(-2, 9, (40, 4), dtype=ids)
    choices[0] = torch.tensor([torch.iinfo(ids).max, torch.iinfo(ids).min, -1, 7], dtype=ids)
    check_route(device, torch.randn(40, 7), 4, choices=choices, **settings)


@pytest.mark.parametrize("num_experts", [8, 64])
def test_strided_and_misaligned_inputs(device, dtype, num_experts):
    storage = torch.randn(20 * num_experts + 1, device=device).to(dtype).requires_grad_()
    bias = torch.randn(2 * num_experts + 1, device=device)
    mask = (torch.rand(40, device=device) < 0.8)[::2]

    def results(logits, bias):
        routing = mk.route(logits, 2, bias=bias, mask=mask)
        loss = routing.weights.T[0].sum() + routing.mean_scores.T[0].sum()
        return routing.experts, routing.weights, torch.autograd.grad(loss, logits)[0]

    for logits in (storage[1:].view(20, -1), storage[1:].view(-1, 20).T):
        for view in (bias[1::2], bias[1 : num_experts + 1]):
            expected = results(logits.clone(memory_format=torch.contiguous_format), view.clone())
            torch.testing.assert_close(results(logits, view), expected, rtol=0, atol=0)


@pytest.mark.parametrize("num_experts", [6, 72])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.5, "logit_std": 1.0},
        {"score": "sigmoid", "expert_groups": 2, "groups_kept": 1, "group_top": 3},
        {"score": "sqrt_softplus", "capacity": 3, "priority": "weight", "reroute": 9},
        {"selection": "sinkhorn", "sinkhorn_iterations": 2, "capacity": 3, "priority": "confidence"},
        {"selection": "gumbel_second", "keep_threshold": 0.5},
    ],
)
def test_non_finite_logits_give_distinct_valid_experts(device, num_experts, settings):
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, 1.0])
    logits = torch.cat([values[:, None].expand(-1, num_experts), values[torch.randint(8, (30, num_experts))]])
    routing = mk.route(logits.to(device).requires_grad_(), 3, **settings, **COEFS)
    (routing.weights.sum() + routing.aux_loss).backward()
    assert (routing.choices[:, 0] >= 0).all()
    for ids in (routing.choices, routing.experts):
        assert ((ids >= -1) & (ids < num_experts)).all()
        assert reference.tally(ids.cpu().long(), num_experts).max() == 1


@pytest.mark.parametrize("score", SCORES)
def test_minus_infinity_shuts_an_expert_out(device, score):
    logits = torch.randn(20, 6, device=device)
    shut = torch.cat([logits, torch.full_like(logits[:, :1], -math.inf)], dim=1)
    results = []
    for leaf in (logits.requires_grad_(), shut.requires_grad_()):
        routing = mk.route(leaf, 2, score=score, z_coef=0.1, entropy_coef=0.1)
        (routing.weights[:, 0].sum() + routing.aux_loss).backward()
        results.append((routing.experts, routing.weights, routing.aux_loss, leaf.grad[:, :6]))
    torch.testing.assert_close(*results)
    assert not shut.grad[:, 6].any()


def test_backward_takes_any_ids(device):
    routing = mk.route(torch.randn(12, 5, device=device), 3)
    hostile = torch.tensor([5, -7, 2**31 - 1], dtype=torch.int32, device=device).expand(12, 3)
    tensors = routing.logits, None, hostile, hostile, routing.summary, routing.weights, None, None, None, None
    grad = torch.ops.moe_kernels._route_backward(*tensors, "softmax", "before_drop", 1.0, None, 0.0, 0.0, 0.0, 0.0)
    assert not grad.any()


@pytest.mark.parametrize("num_experts", [8, 200])
def test_a_token_gets_the_same_bits_in_any_batch(device, num_experts):
    logits = torch.randn(301, num_experts, device=device)
    whole = mk.route(logits, 4)
    for part in (slice(0, 1), slice(300, 301), slice(3, 10)):
        alone = mk.route(logits[part], 4)
        assert torch.equal(alone.experts, whole.experts[part])
        assert torch.equal(alone.weights, whole.weights[part])


def test_results_repeat_bit_for_bit(device):
    logits, threads = torch.randn(1500, 40, device=device, requires_grad=True), torch.get_num_threads()
    runs = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        outputs = torch.ops.moe_kernels.route(logits, 4, capacity=140, reroute=1, **COEFS)
        runs.append([*outputs, *torch.autograd.grad(outputs[0][:, 0].sum() + outputs[8], logits)])
    torch.testing.assert_close(runs[1:], runs[:2], rtol=0, atol=0)


def test_a_bias_gets_no_gradient(device):
    bias = torch.zeros(4, device=device, requires_grad=True)
    logits = torch.randn(5, 4, device=device, requires_grad=True)
    mk.route(logits, 1, bias=bias).weights.sum().backward()
    assert bias.grad is None
    assert logits.grad.any()


@pytest.mark.parametrize(("tokens", "num_experts", "k"), [(0, 4, 1), (300, 5, 2), (50, 72, 8), (3, 600, 4)])
def test_margin_histogram(device, tokens, num_experts, k):
    logits, bias, mask = torch.randn(tokens, num_experts), torch.randn(num_experts) / 9, torch.rand(tokens) < 0.8
    choices = mk.route(logits, k, score="sigmoid", bias=bias, mask=mask).choices
    actual = margin_histogram(*(tensor.to(device) for tensor in (logits, bias, choices, mask)), 37)
    assert torch.equal(actual.cpu(), reference.margin_histogram(logits.double(), bias, choices, mask, 37))


def test_margin_histogram_takes_any_values(device):
    logits = torch.tensor([[math.nan] * 4, [math.inf, -math.inf, 0, 1]], device=device)
    choices = torch.tensor([[9, -5], [1, 1]], dtype=torch.int32, device=device)
    for bias in ([0.0] * 4, [math.nan, math.inf, -math.inf, 0]):
        assert margin_histogram(logits, torch.tensor(bias, device=device), choices).sum(1).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.zeros(4)}, r"logits must have shape \[tokens, experts\]"),
        ({"logits": torch.zeros(4, 6).double()}, "logits must have dtype float32 or bfloat16 or float16"),
        ({"logits": torch.zeros(1, 4097)}, "number of experts in logits must be at most 4096, got 4097"),
        ({"logits": torch.zeros(1, 1).expand(2**29, 4096)}, r"tokens \* k, must be at most"),
        ({"k": 7}, "k must be from 1 to the number of experts, 6, got 7"),
        ({"k": 0}, "k must be from 1"),
        ({"k": -1, "keep_threshold": 0.5}, "k must be from 1"),
        ({"score": "relu"}, "score must be one of 'softmax', 'sigmoid', 'sqrt_softplus', got 'relu'"),
        ({"normalize": "yes"}, "normalize must be one of"),
        ({"priority": "late"}, "priority must be one of"),
        ({"selection": "best"}, "selection must be one of"),
        ({"loss_counts": "all"}, "loss_counts must be one of"),
        ({"bias": torch.zeros(5)}, r"bias must have shape \[experts\] = \[6\], got \[5\]"),
        ({"bias": torch.zeros(6).bfloat16()}, "bias must have dtype float32"),
        ({"bias": torch.zeros(6), "selection": "sinkhorn"}, "neither a bias nor groups_kept"),
        ({"mask": torch.ones(4)}, "mask must have dtype bool"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, "mask must have shape"),
        ({"choices": torch.zeros(4, 3, dtype=torch.int64)}, "choices must have shape"),
        ({"noise": torch.zeros(4, 6)}, "noise must have shape"),
        ({"gumbel": torch.zeros(4, 2)}, "gumbel must have shape"),
        ({"capacity": -1}, "capacity must be at least 0"),
        ({"loss_group_size": 3}, "loss_group_size must be a positive divisor"),
        ({"capacity": 1, "capacity_group_size": 0}, "capacity_group_size must be a positive divisor"),
        ({"expert_groups": 4}, "expert_groups must be a positive divisor"),
        ({"groups_kept": 1}, "need expert_groups"),
        ({"expert_groups": 6, "groups_kept": 1}, "k must be at most the 1 experts"),
        ({"expert_groups": 3, "groups_kept": 4}, "groups_kept must be at most 3"),
        ({"expert_groups": 3, "group_top": 3}, "group_top must be at most 2"),
        ({"pool_capacity": True}, "pool_capacity needs expert_groups"),
        ({"capacity": 1, "exempt": torch.ones(4, dtype=torch.bool)}, "exempt needs priority"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"keep_threshold": -1.0}, "keep_threshold must not be negative"),
        ({"logit_std": -1.0}, "logit_std must not be negative"),
        ({"reroute": -1}, "reroute must not be negative"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        mk.route(**{"logits": torch.zeros(4, 6), "k": 2} | arguments)


def test_arguments_must_share_a_device(cuda):
    with pytest.raises(RuntimeError, match="bias must be on the device of logits"):
        mk.route(torch.zeros(4, 6, device=cuda), 2, bias=torch.zeros(6))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"capacity": 3, "capacity_group_size": 6, "loss_group_size": 4, "reroute": 1},
        {"capacity": 9, "expert_groups": 2, "pool_capacity": True, **COEFS},
    ],
)
def test_opcheck(device, settings):
    logits = torch.randn(12, 6, device=device, requires_grad=True)
    mask = torch.arange(12, device=device) > 1
    torch.library.opcheck(torch.ops.moe_kernels.route, (logits, 2), {"mask": mask, **settings})


def test_opcheck_margin_histogram(device):
    routing = mk.route(torch.randn(12, 6, device=device), 2)
    arguments = routing.logits, torch.zeros(6, device=device), routing.choices
    torch.library.opcheck(torch.ops.moe_kernels.margin_histogram, arguments)


@pytest.mark.parametrize("tokens", [1, 1200])
@pytest.mark.parametrize(
    ("settings", "launches"),
    [
        ({}, 2),
        ({"score": "sigmoid", "expert_groups": 4, "groups_kept": 2, "logit_std": 1.0, "top_p": 0.5}, 2),
        ({"selection": "sinkhorn", "sinkhorn_iterations": 2}, 3),
        ({"capacity": 9}, 3),
        ({"capacity": 9, "priority": "token", "reroute": 3}, 3),
        ({"capacity": 9, "priority": "prefix"}, 4),
        ({"capacity": 9, "priority": "prefix", "normalize": "after_drop"}, 5),
        ({"capacity": 9, "priority": "weight"}, 4),
    ],
)
def test_launches(cuda, tokens, settings, launches):
    logits = torch.randn(tokens, 16, device=cuda, requires_grad=True)
    with simulator_trace() as forward:
        routing = mk.route(logits, 4, **settings, **COEFS)
    probes = torch.ones_like(routing.weights), torch.ones_like(routing.aux_loss)
    with simulator_trace() as backward:
        torch.autograd.grad([routing.weights, routing.aux_loss], logits, probes)
    assert [event["kind"] for event in forward] == ["kernel"] * (launches + (tokens > 1))  # to add up the tiles
    assert [event["kind"] for event in backward] == ["kernel"]


def test_the_gate_moves_few_more_bytes_than_it_must(cuda):
    logits, k = torch.randn(1024, 128, device=cuda), 8
    with simulator_trace() as events:
        mk.route(logits, k)
    weights_choices_and_experts = 3 * 4 * len(logits) * k
    assert 1 <= events[0]["global_sector_bytes"] / (logits.nbytes + weights_choices_and_experts) <= 1.1
