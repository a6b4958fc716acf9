"""Routing. What is decided by comparing given numbers is exact. What is computed is held to a bound from its terms."""

import torch

from moe_kernels.ops.tally import SCALARS, tally
from moe_kernels.reference import plan as plain_plan
from moe_kernels.reference import route as reference
from moe_kernels.reference import tally as plain_tally
from tests.properties.drawing import FLOATS, assert_equal, assert_within, for_all

ops = torch.ops.moe_kernels
SCORES = "softmax", "sigmoid", "sqrt_softplus"
WEIGHTS, EXPERTS, CHOICES = range(3)

# Of a score, and of a sum or a quotient of scores, all positive: 128 roundings, for logits at most 8 apart.
RELATIVE = 2**-17


def shape_of(draw, least_experts=1):
    experts = draw.size(least_experts, 12, 32, 33, 64, 130, 516)
    tokens = draw.size(0, 24, 36, 260) if experts < 100 else draw.size(0, 12, 36)
    return tokens, experts, draw.size(1, min(experts, 8), min(experts, 40))


def capacity_of(draw, tokens, *priorities):
    return {
        "capacity": draw.size(0, 6, 40),
        "capacity_group_size": draw.divisor(tokens) if draw.flag() else None,
        "priority": draw.one_of(*priorities),
        "prefix_slack": draw.size(0, 2),
    }


def routed(draw, logits, k, settings):
    return [output.cpu() for output in ops.route(draw.placed(logits), k, **draw.all_placed(settings))]


def assert_same_integers(actual, exact):
    assert_equal(*([output for output in outputs if not output.is_floating_point()] for outputs in (actual, exact)))


@for_all
def test_make_plan(draw):
    tokens, k, experts = draw.size(0, 40, 300, 1100), draw.size(0, 5), draw.size(1, 9, 64, 600)
    case = {"experts": draw.ids(tokens, k, experts), "num_experts": experts}
    if k and draw.one_of(True, True, False):
        case |= capacity_of(draw, tokens, "weight", "confidence", "choice", "token", "prefix", "random")
        case["weights"] = draw.keys(tokens, k, finite=draw.flag()).to(draw(FLOATS))
        if experts * tokens > 10000:
            case["capacity_group_size"] = None
    assert_equal(ops.make_plan(**draw.all_placed(case)), plain_plan.make_plan(**case))


def settings_that_compare_logits(draw, tokens, experts, k):
    """Settings under which no computed score decides anything."""
    settings = {
        "score": draw.one_of(*SCORES),
        "normalize": draw.one_of(None, "none", "before_drop", "after_drop"),
        "scale": draw.one_of(1.0, 2.5),
        "mask": draw.mask(tokens),
        "route_masked": draw.flag(),
        "loss_group_size": draw.divisor(tokens) if draw.flag() else None,
        "loss_counts": draw.one_of("top_k", "choices", "first"),
        "expert_groups": draw.divisor(experts) if draw.flag() else None,
        "selection": draw.one_of("top_k", "gumbel", "gumbel_second"),
        "gumbel": draw.keys(tokens, experts),
        "choices": draw.ids(tokens, k, experts) if draw.one_of(False, False, True) else None,
    }
    if draw.flag():
        settings |= capacity_of(draw, tokens, "choice", "token", "prefix", "random")
        settings |= {"noise": draw.keys(tokens, k), "reroute": draw.one_of(0, 1, 5)}
        settings["pool_capacity"] = bool(settings["expert_groups"]) and draw.flag()
        settings["exempt"] = draw.mask(tokens) if settings["priority"] == "random" else None
    return settings


@for_all
def test_route_and_its_gradient(draw):
    tokens, experts, k = shape_of(draw)
    settings = settings_that_compare_logits(draw, tokens, experts, k)
    settings |= {name: draw.one_of(0.0, 0.5) for name in ("balance_coef", "z_coef", "entropy_coef")}
    logits = draw.keys(tokens, experts).to(draw(FLOATS))
    leaves = draw.placed(logits).requires_grad_(), logits.double().requires_grad_()
    actual, exact = ops.route(leaves[0], k, **draw.all_placed(settings)), reference.route(leaves[1], k, **settings)
    assert_same_integers(actual, exact)

    # A logarithm's error is absolute, and at most RELATIVE. The z-loss squares one that is under 11.
    floors = {"weights": 0, "mean_scores": 0, "summary": 0, "balance_loss": 0, "z_loss": 22, "aux_loss": 12}
    pairs = [pair for pair in zip(actual, exact, strict=True) if pair[1].is_floating_point()]
    for (name, floor), (ours, wanted) in zip(floors.items(), pairs, strict=True):
        assert_within(ours, wanted, RELATIVE * (wanted.detach().abs() + floor), name)

    # No score's logarithm has a slope over 1, so what an output passes to one logit is a few times the output at most.
    name = draw.one_of("weights", "mean_scores", "balance_loss", "z_loss", "aux_loss")
    ours, wanted = dict(zip(floors, pairs, strict=True))[name]
    probe = torch.randint(-2, 3, wanted.shape).double()
    (grad,), (exact_grad,) = (
        torch.autograd.grad(output, leaf, probe.to(output)) for output, leaf in zip((ours, wanted), leaves, strict=True)
    )
    if name == "weights":
        terms = (probe * wanted.detach()).abs().sum(1, keepdim=True)
    else:
        group_tokens, _, group_weight, token_weight, load = exact[5][:, : 4 + experts].tensor_split([1, 2, 3, 4], 1)
        balance = group_weight * (load.amax(1, keepdim=True) + 1) / group_tokens.clamp(min=1)
        by_name = {"mean_scores": 1 / group_tokens.clamp(min=1), "balance_loss": balance, "z_loss": 22 * token_weight}
        terms = 2 * by_name.get(name, balance + 22 * token_weight)
        terms = terms.repeat_interleave(settings["loss_group_size"] or tokens, 0)
    info = torch.finfo(logits.dtype)
    assert_within(
        grad, exact_grad, 2 * RELATIVE * terms + info.eps * (exact_grad.abs() + info.tiny), f"gradient of {name}"
    )


@for_all
def test_logits_that_are_not_finite(draw):
    """Choices, drops and the plan are as defined, and the other tokens keep their bits."""
    tokens, experts, k = shape_of(draw)
    settings = settings_that_compare_logits(draw, tokens, experts, k)
    clean, spoiled = draw.keys(tokens, experts).to(draw(FLOATS)), torch.rand(tokens, 1) < 0.5
    logits = draw.keys(tokens, experts, finite=False).to(clean.dtype).where(spoiled, clean)
    assert_same_integers(routed(draw, logits, k, settings), reference.route(logits, k, **settings))

    dropless = settings | {"capacity": None}
    assert_equal(*(routed(draw, values, k, dropless)[WEIGHTS][~spoiled[:, 0]] for values in (logits, clean)))


@for_all
def test_a_bias_and_expert_groups(draw):
    """Rounding may settle a near tie either way, so this asks that nothing clearly better was left out."""
    tokens, experts, k = shape_of(draw)
    groups = draw.divisor(experts)
    size = experts // groups
    kept, top = draw.size(-(-k // size), groups), draw.size(1, min(size, 5))
    logits, bias = draw.keys(tokens, experts).to(draw(FLOATS)), draw.keys(experts) / 8
    settings = {"score": draw.one_of(*SCORES), "bias": bias, "expert_groups": groups, "groups_kept": kept}
    actual = routed(draw, logits, k, settings | {"group_top": top})
    choices = actual[CHOICES].long()
    assert (reference.tally(choices, experts).clamp(max=1).sum(1) == k).all()
    replayed = reference.route(logits.double(), k, **settings, choices=choices)
    assert_same_integers(actual, replayed)
    assert_within(actual[WEIGHTS], replayed[WEIGHTS], RELATIVE * replayed[WEIGHTS], "weights")

    keys, slack = reference.scores_of(logits.double(), settings["score"], 0) + bias, 6 * RELATIVE
    standing = keys.unflatten(1, (groups, size)).topk(top).values.sum(2)
    ranked = torch.cat([standing.sort(descending=True).values, standing.new_full((tokens, 1), -torch.inf)], 1)
    visited = reference.tally(choices // size, groups) > 0
    assert (visited.sum(1) <= kept).all() and (standing >= ranked[:, kept - 1, None] - top * slack)[visited].all()
    is_open = (visited | (standing > ranked[:, kept, None] + top * slack)).repeat_interleave(size, 1)
    best_left = keys.where(is_open, -torch.inf).scatter(1, choices, -torch.inf).amax(1, keepdim=True)
    assert (torch.cat([keys.gather(1, choices), best_left], 1).diff() <= slack).all()


@for_all
def test_dropping_by_weight(draw):
    """The weights of the same call without a capacity are the keys."""
    tokens, experts, k = shape_of(draw)
    logits, capacity = draw.keys(tokens, experts, finite=draw.flag()), capacity_of(draw, tokens, "weight", "confidence")
    normalize = draw.one_of("none", "before_drop") if capacity["priority"] == "weight" else "none"
    settings = {"score": draw.one_of(*SCORES), "normalize": normalize, "mask": draw.mask(tokens)}
    free, capped = routed(draw, logits, k, settings), routed(draw, logits, k, settings | capacity)
    assert_equal(capped[9:], plain_plan.make_plan(free[CHOICES], experts, **capacity, weights=free[WEIGHTS]))
    assert_equal(capped[EXPERTS], free[CHOICES].where(capped[10] >= 0, -1))
    assert_equal(capped[WEIGHTS].nan_to_num(-1), free[WEIGHTS].where(capped[10] >= 0, 0).nan_to_num(-1))


@for_all
def test_any_settings_on_any_logits_keep_the_invariants(draw):
    tokens, experts, k = shape_of(draw)
    logits = (draw.keys(tokens, experts, finite=draw.flag()) * draw.one_of(1, 1e4, 1e38)).to(draw(FLOATS))
    settings = settings_that_compare_logits(draw, tokens, experts, k) | {"choices": None, "route_masked": False}
    settings |= {
        "top_p": draw.one_of(0.0, 0.5),
        "keep_threshold": draw.one_of(0.0, 0.4),
        "noise": torch.rand(tokens, k),
    }
    settings |= {
        "logit_std": draw.one_of(0.0, 1.0),
        "selection": draw.one_of("sinkhorn", "top_k"),
        "sinkhorn_iterations": 2,
    }
    weights, kept, choices, counts, *others = routed(draw, logits, k, settings)
    real = torch.ones(tokens, dtype=torch.bool) if settings["mask"] is None else settings["mask"]
    assert torch.equal(choices[:, 0] >= 0, real) and (kept[~real] == -1).all() and not weights[kept < 0].any()
    assert_equal(counts, reference.tally(choices.long(), experts).sum(0))
    assert all((reference.tally(ids.long(), experts) <= 1).all() for ids in (choices, kept))
    assert_equal(others[5:7], plain_plan.make_plan(kept, experts)[:2])
    if "capacity" in settings and settings["exempt"] is None and tokens:
        runs = kept.long().view(-1, (settings["capacity_group_size"] or tokens) * k)
        assert reference.tally(runs, experts).max() <= settings["capacity"]


@for_all
def test_margin_histogram(draw):
    """Each count lies in its margin's bin, or in the next where the margin is at the edge."""
    tokens, experts, k = shape_of(draw, least_experts=2)
    logits, bias = draw.keys(tokens, experts).to(draw(FLOATS)), draw.keys(experts) / 8
    choices = torch.rand(tokens, experts).argsort(1)[:, : min(k, experts - 1)].int()
    case = {"logits": logits, "bias": bias, "choices": choices, "mask": draw.mask(tokens), "bins": draw.size(1, 50)}
    score = draw.one_of(*SCORES)
    at_or_below = ops.margin_histogram(**draw.all_placed(case), score=score).cpu().cumsum(1)

    scores = reference.scores_of(logits.double(), score, 0)[slice(None) if case["mask"] is None else case["mask"]]
    chosen = choices.long()[slice(None) if case["mask"] is None else case["mask"]]
    margins = ((scores + bias).scatter(1, chosen, -torch.inf).amax(1, keepdim=True) - scores)[..., None]
    edges = torch.linspace(bias.min().item() - 1, bias.max().item() + 1, case["bins"] + 1, dtype=torch.float64)[1:]
    edges[-1] = torch.inf
    assert ((margins < edges - 8 * RELATIVE).sum(0) <= at_or_below).all()
    assert (at_or_below <= (margins < edges + 8 * RELATIVE).sum(0)).all()


@for_all
def test_tally(draw):
    tokens, experts, k = shape_of(draw)
    tensors = draw.ids(tokens, k, experts).int(), draw.ids(tokens, k, experts).int(), draw.mask(tokens)
    sizes = experts, draw.divisor(tokens), draw.size(1, 5)
    expected = torch.randint(2**40, (len(SCALARS) + experts + 2 * sizes[2],))
    totals = expected.to(draw.device, copy=True)
    tally(totals, *map(draw.placed, tensors), *sizes)
    plain_tally.tally(expected, *tensors, *sizes)
    assert_equal(totals, expected)
