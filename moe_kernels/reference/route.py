"""Reference for `moe_kernels.ops.route` and `moe_kernels.ops.margin_histogram`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.reference.plan import drop, sort_slots

SCORES_FLOOR, SURVIVORS_FLOOR = 1e-20, 2.0**-23


def widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def scores_of(logits: Tensor, score: str, logit_std: float) -> Tensor:
    if logit_std:
        centered = logits - logits.mean(1, keepdim=True)
        variance = centered.square().sum(1, keepdim=True) / max(logits.shape[1] - 1, 1)
        logits = logit_std * centered / variance.clamp(min=1e-12).sqrt()
    if score == "sqrt_softplus":
        return F.softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).sqrt()
    return logits.softmax(1) if score == "softmax" else logits.sigmoid()


def ranking(keys: Tensor, closed: Tensor | None = None) -> Tensor:
    """Each row's columns from the largest key down, with ties to the lower, NaN as -inf, and the `closed` last."""
    order = keys.nan_to_num(-math.inf, math.inf, -math.inf).argsort(dim=1, descending=True, stable=True)
    return order if closed is None else order.gather(1, closed.gather(1, order).int().argsort(dim=1, stable=True))


def tally(ids: Tensor, count: int) -> Tensor:
    """How often each of `count` values is in each row of `ids`. -1 is none."""
    return ids.new_zeros(len(ids), count + 1).scatter_add(1, ids + 1, torch.ones_like(ids))[:, 1:]


def outside_best_groups(keys: Tensor, groups: int, kept: int, top: int) -> Tensor:
    grouped = keys.nan_to_num(-math.inf, math.inf, -math.inf).unflatten(1, (groups, -1))
    best = ranking(grouped.topk(top).values.sum(2))[:, :kept]
    return (tally(best, groups) == 0).repeat_interleave(grouped.shape[2], dim=1)


def sinkhorn_shift(logits: Tensor, iterations: int) -> Tensor:
    shift = logits.new_zeros(logits.shape[1])
    for _ in range(iterations):
        totals = (logits + shift).softmax(1).nansum(0)
        shift = shift - (totals / totals.mean()).nan_to_num(1).clamp(min=1e-30).log()
    return shift


def route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    normalize: str | None = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    capacity: int | None = None,
    priority: str = "choice",
    capacity_group_size: int | None = None,
    loss_group_size: int | None = None,
    choices: Tensor | None = None,
    noise: Tensor | None = None,
    logit_std: float = 0.0,
    selection: str = "top_k",
    gumbel: Tensor | None = None,
    sinkhorn_iterations: int = 30,
    expert_groups: int | None = None,
    groups_kept: int | None = None,
    group_top: int | None = None,
    top_p: float = 0.0,
    keep_threshold: float = 0.0,
    prefix_slack: int = 4,
    reroute: int = 0,
    pool_capacity: bool = False,
    exempt: Tensor | None = None,
    route_masked: bool = False,
    loss_counts: str = "top_k",
    balance_coef: float = 0.0,
    z_coef: float = 0.0,
    entropy_coef: float = 0.0,
) -> list[Tensor]:
    tokens, num_experts = logits.shape
    normalize = normalize or ("none" if k == 1 else "before_drop")
    real = logits.new_ones(tokens, 1, dtype=torch.bool) if mask is None else mask[:, None]
    logits = widen(logits).where(real | route_masked, 0)
    if noise is None and (keep_threshold or priority == "random"):
        noise = torch.rand(tokens, k, device=logits.device)

    # Score.
    scores = scores_of(logits, score, logit_std)
    shares = scores / scores.sum(1, keepdim=True).clamp(min=SCORES_FLOOR)

    def scores_at(ids: Tensor) -> Tensor:
        return scores.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)

    # Select.
    keys, closed = logits.detach(), torch.zeros_like(logits, dtype=torch.bool)
    top_k = ranking(keys)[:, :k]
    group_size = num_experts // (expert_groups or 1)
    limited = bool(expert_groups and groups_kept and groups_kept < expert_groups)
    if selection == "sinkhorn":
        keys = keys + sinkhorn_shift(keys[real[:, 0]], sinkhorn_iterations)
    elif selection != "top_k":
        keys = keys + (-(-torch.rand_like(keys).log()).log() if gumbel is None else gumbel)
    elif bias is not None or limited:
        keys = scores.detach() + (0 if bias is None else bias.detach())
    if limited and expert_groups and groups_kept:
        closed = outside_best_groups(keys, expert_groups, groups_kept, group_top or max(1, k // groups_kept))
    made = top_k[:, : int(selection == "gumbel_second")]
    if choices is not None:
        made = choices.long().where((choices >= 0) & (choices < num_experts), -1)
    order = torch.cat([made, ranking(keys, closed | (tally(made, num_experts) > 0))], dim=1)
    chosen = order[:, :k]
    runners_up = order[:, k : min(k + reroute, (groups_kept or expert_groups or 1) * group_size)]
    if top_p and choices is None:
        before = F.pad(shares.gather(1, chosen).cumsum(1), (1, -1))
        chosen = chosen.where(~(before >= top_p), -1)
    chosen = chosen.where(real | route_masked, -1)

    # Drop.
    total = scores_at(chosen).sum(1, keepdim=True).clamp(min=SCORES_FLOOR)
    experts = chosen
    if keep_threshold and noise is not None:
        is_first = torch.arange(k, device=logits.device) == 0
        experts = chosen.where(is_first | (noise < scores_at(chosen) / total / keep_threshold), -1)
    if capacity is not None:
        weighed = scores_at(chosen) / (total if priority == "weight" and normalize == "before_drop" else 1)
        standing = noise if priority == "random" else weighed
        pool = group_size if pool_capacity else 1
        experts = drop(
            experts, capacity, capacity_group_size, priority, standing, prefix_slack, pool, exempt, runners_up
        )
        normalize = "after_drop" if reroute and normalize != "none" else normalize

    # Weigh.
    weights = scores_at(experts)
    if normalize != "none":
        survivors = weights.sum(1, keepdim=True).clamp(min=SURVIVORS_FLOOR)
        weights = (weights / (total if normalize == "before_drop" else survivors)).where(experts >= 0, 0)

    # Count, and take the losses.
    def per_group(values: Tensor) -> Tensor:
        grouped = (1, tokens) if loss_group_size is None else (tokens // loss_group_size, loss_group_size)
        return values.where(real, 0).unflatten(0, grouped).sum(1).to(logits.dtype)

    group_tokens = per_group(real.long())
    picked = per_group(tally({"top_k": top_k, "choices": chosen, "first": chosen[:, :1]}[loss_counts], num_experts))
    picks = picked.sum(1, keepdim=True)
    load = num_experts * picked / picks.clamp(min=1)
    mean_scores = per_group(shares) / group_tokens.clamp(min=1)
    visited = tally(chosen // group_size, expert_groups or 1)[:, : expert_groups or 0].clamp(max=1)
    visits = per_group(visited) / group_tokens.clamp(min=1)
    group_weight = group_tokens.clamp(max=1) / group_tokens.clamp(max=1).sum().clamp(min=1)
    token_weight = group_tokens.sum().clamp(max=1) / group_tokens.sum().clamp(min=1)
    summary = torch.cat([group_tokens, picks, group_weight, token_weight.expand_as(picks), load, visits], dim=1)

    balance_loss = (group_weight * load * mean_scores).sum()
    z_loss = per_group(logits.logsumexp(1, keepdim=True).square()).sum() * token_weight
    entropy = -per_group(shares * shares.clamp(min=1e-30).log()).sum() * token_weight
    terms = [(balance_coef, balance_loss), (z_coef, z_loss), (entropy_coef, entropy)]
    aux_loss = sum((coef * loss for coef, loss in terms if coef), start=logits[:0].sum())

    counts = tally(chosen, num_experts).where(real, 0).sum(0)
    places = None if pool_capacity or exempt is not None else capacity
    plan = sort_slots(experts, num_experts, places, capacity_group_size)
    losses = [balance_loss, z_loss, aux_loss]
    return [weights * scale, experts.int(), chosen.int(), counts, mean_scores, summary, *losses, *plan]


def margin_histogram(
    logits: Tensor,
    bias: Tensor,
    choices: Tensor,
    mask: Tensor | None = None,
    bins: int = 1000,
    score: str = "sigmoid",
    logit_std: float = 0.0,
) -> Tensor:
    scores = scores_of(widen(logits.detach()), score, logit_std)
    bar = (scores + bias).where(tally(choices.long(), len(bias)) == 0, -math.inf).amax(1, keepdim=True)
    low, high = bias.min() - 1, bias.max() + 1
    places = ((bar - scores - low) * (bins / (high - low))).nan_to_num(bins).clamp(0, bins - 1).long()
    return tally((places if mask is None else places[mask]).T, bins).int()
