"""Routing as one operator: from logits to choices, weights, losses and a plan."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.ops.library import fake, kernel, needs_grad, operator
from moe_kernels.ops.limits import MAX_EXPERT_GROUPS, at_most, check_slots
from moe_kernels.ops.plan import Plan, empty_plan
from moe_kernels.reference import route as reference

_route = kernel("route")
_route_backward = kernel("route_backward")

# Columns of Routing.summary, as in csrc/common/gate.h.
_GROUP_WEIGHT, _LOAD = 2, 4

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True)
class Routing:
    """Where T tokens go among E experts. G is the number of loss groups.

    Attributes:
        logits: [T, E], as given.
        weights: fp32 [T, k], differentiable. 0 where `experts` is -1.
        experts: int32 [T, k], after drops and rerouting. -1 where dropped, and where `choices` is.
        choices: int32 [T, k], before drops, best first. -1 where the token is masked or makes fewer choices.
        counts: int64 [E]. The real tokens' choices of each expert.
        mean_scores: fp32 [G, E], differentiable. The mean over a group's real tokens of score / sum of scores.
        summary: fp32. What the backward pass keeps of each group; the properties read it.
        balance_loss: the mean over groups of `(relative_load * mean_scores).sum(1)`. 1 at perfect balance.
        z_loss: the mean over real tokens of the squared logsumexp of the logits.
        aux_loss: all losses, times their coefficients.
        plan: the plan of `experts`.
    """

    logits: Tensor
    weights: Tensor
    experts: Tensor
    choices: Tensor
    counts: Tensor
    mean_scores: Tensor
    summary: Tensor
    balance_loss: Tensor
    z_loss: Tensor
    aux_loss: Tensor
    plan: Plan

    @property
    def relative_load(self) -> Tensor:
        """[G, E]. What the balance loss counts for each expert, over the mean for all."""
        return self.summary[:, _LOAD : _LOAD + self.counts.shape[0]]

    @property
    def visits(self) -> Tensor:
        """[G, expert_groups]. The share of a group's real tokens that choose any expert of an expert group."""
        return self.summary[:, _LOAD + self.counts.shape[0] :]

    def mean_over_groups(self, terms: Tensor) -> Tensor:
        """Sums each row of `terms` [G, n], and averages over the groups that have a real token."""
        return (terms * self.summary[:, _GROUP_WEIGHT, None]).sum()


torch.export.register_dataclass(Routing, serialized_type_name="moe_kernels.Routing")


def _as_routing(op: Callable[Arguments, list[Tensor]]) -> Callable[Arguments, Routing]:
    """Names the operator's outputs, so that its long signature is written once."""

    @functools.wraps(op)
    def call(logits: Any, *args: Any, **kwargs: Any) -> Routing:
        outputs: list[Any] = op(logits, *args, **kwargs)  # type: ignore[arg-type]
        return Routing(logits, *outputs[:9], Plan(*outputs[9:]))  # type: ignore[call-arg]

    call.__signature__ = inspect.signature(op).replace(return_annotation=Routing)  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


@_as_routing
@operator("route", reference.route)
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
    """Scores `logits` [T, E], chooses `k` experts a token, weighs them, drops what does not fit, and makes the plan.

    Returns a `Routing`. `torch.ops.moe_kernels.route` returns its tensors from `weights` on, and then the plan's.
    Ties go to the lower expert, and then to the earlier token. NaN ranks as -inf.

    Args:
        score: "softmax", "sigmoid" or "sqrt_softplus".
        normalize: "none", "before_drop" or "after_drop". Left out, "none" at k = 1 and "before_drop" otherwise.
        scale: multiplies the weights, last.
        bias: fp32 [E]. Added to the scores to choose experts, and never part of a weight.
        mask: bool [T], true for real tokens. The others get no expert, and enter no count or loss.
        capacity: slots for each expert in each capacity group. None drops nothing.
        priority: which slots an expert keeps: "choice" (first choices first, then the earlier token), "token",
            "prefix" (token order, under a limit that grows with the position), "weight" (the largest),
            "confidence" (first choices first, then the token whose first choice scores highest) or "random".
        capacity_group_size: tokens in each run that has its own capacity. None is all of them.
        loss_group_size: tokens in each run that has its own balance loss. None is all of them.
        choices: int32 or int64 [T, k]. Replays these experts, with fresh weights. An id outside [0, E) is skipped.
        noise: fp32 [T, k]. The uniform draws of priority "random" and of `keep_threshold`. Drawn if left out.
        logit_std: unless 0, each token's logits are standardised to this deviation before they are scored.
        selection: "top_k"; "gumbel", the top k of logits + `gumbel`; "gumbel_second", the same after a noiseless first
            choice; or "sinkhorn", the top k once `sinkhorn_iterations` have evened out the experts' totals.
        gumbel: fp32 [T, E]. The Gumbel draws. Drawn if left out.
        expert_groups: cuts the experts into this many equal runs, such as devices.
        groups_kept: a token chooses only within this many expert groups, its best.
        group_top: a group scores the sum of this many of its largest score + bias. Left out, max(1, k // groups_kept).
        top_p: unless 0, a token stops choosing once its choices hold this share of its scores.
        keep_threshold: unless 0, a choice after the first is dropped unless its draw < normalised weight / this.
        prefix_slack: under "prefix", position t of S may fill an expert to ceil(capacity * t / S) + this.
        reroute: how many of its next-best experts, one a round, a token tries for the slots that did not fit.
            Weights that are normalised are then normalised over the final experts.
        pool_capacity: the capacity is that of each expert group, not of each expert.
        exempt: bool [T]. Under "weight", "confidence" or "random", tokens that go first and are never dropped.
        route_masked: masked tokens get experts after all, but still enter no count or loss.
        loss_counts: what the balance loss counts: "top_k" (of the logits, whatever steers the choices), "choices", or
            "first" (choices).
        balance_coef, z_coef, entropy_coef: of `aux_loss`. The entropy is the mean one of a token's share of scores.
    """
    normalize = normalize or ("none" if k == 1 else "before_drop")

    def draw(columns: int | None) -> Tensor:
        if logits.dim() == 2:
            tokens, experts = logits.shape
            at_most("route", "k", k, experts)
            at_most("route", "expert_groups", expert_groups or 0, MAX_EXPERT_GROUPS)
            check_slots("route", tokens, k, experts, capacity, capacity_group_size)
        return torch.rand(logits[..., :columns].shape, dtype=torch.float32, device=logits.device)

    if noise is None and (keep_threshold or (priority == "random" and capacity is not None)):
        noise = draw(k)
    if gumbel is None and selection.startswith("gumbel"):
        gumbel = -(-draw(None).log()).log()
    arguments = (
        k, score, normalize, scale, bias, mask, capacity, priority, capacity_group_size, loss_group_size, choices,
        noise, logit_std, selection, gumbel, sinkhorn_iterations, expert_groups, groups_kept, group_top, top_p,
        keep_threshold, prefix_slack, reroute, pool_capacity, exempt, route_masked, loss_counts, balance_coef, z_coef,
        entropy_coef,
    )  # fmt: skip
    if not needs_grad(logits, bias, noise, gumbel):
        return _route(logits, *arguments)
    if reroute and capacity is not None and normalize != "none":
        normalize = "after_drop"
    kept = (score, normalize, scale, loss_group_size, logit_std, balance_coef, z_coef, entropy_coef)
    return list(_Route.apply(logits, mask, arguments, kept))


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: Tensor | None, arguments: tuple, kept: tuple) -> tuple[Tensor, ...]:
        outputs = _route(logits, *arguments)
        _, experts, choices, _, _, summary = outputs[:6]
        ctx.save_for_backward(logits, mask, choices, experts, summary)
        ctx.mark_non_differentiable(summary)
        ctx.set_materialize_grads(False)
        ctx.settings = kept
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        weights, _, _, _, mean_scores, _, balance_loss, z_loss, aux_loss = grads[:9]
        grad = _route_backward(*ctx.saved_tensors, weights, mean_scores, balance_loss, z_loss, aux_loss, *ctx.settings)
        return grad, None, None, None


@fake("route")
def _(logits: Tensor, *arguments: Any) -> list[Tensor]:
    given = dict(zip(list(inspect.signature(route).parameters)[1:], arguments, strict=True))
    (tokens, num_experts), k = logits.shape, given["k"]
    groups = 1 if given["loss_group_size"] is None else tokens // given["loss_group_size"]
    capacity = None if given["pool_capacity"] or given["exempt"] is not None else given["capacity"]
    floats = functools.partial(logits.new_empty, dtype=torch.float32)
    choices = logits.new_empty((tokens, k), dtype=torch.int32)
    return [
        floats((tokens, k)),
        torch.empty_like(choices),
        choices,
        logits.new_empty((num_experts,), dtype=torch.int64),
        floats((groups, num_experts)),
        floats((groups, _LOAD + num_experts + (given["expert_groups"] or 0))),
        *(floats(()) for _ in range(3)),
        *empty_plan(choices, num_experts, capacity, given["capacity_group_size"]),
    ]


@fake("route_backward")
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)
