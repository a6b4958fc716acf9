"""A balance loss over the whole optimiser step."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router
from moe_kernels.routers.counting import add_in_backward
from moe_kernels.routers.update import is_distributed


class GlobalBatchRouter(Router):
    """Weighs this batch's scores by the load of all ranks, over this step's micro-batches so far (Qiu et al., 2025).

    Single sequences may then prefer some experts. In training, each pass sums E counts over `group`, by default all
    ranks. An earlier micro-batch counts once its backward pass has run, until `update_routers`.
    """

    def __init__(
        self, hidden_size: int, num_experts: int, *, group: "dist.ProcessGroup | None" = None, **settings: Any
    ) -> None:
        super().__init__(hidden_size, num_experts, **settings)
        self.group = group
        self.add_pending("counts", num_experts)

    def settings_for(self, logits: Tensor, sequence: int) -> dict[str, Any]:
        return super().settings_for(logits, sequence) | {"balance_coef": 0.0}  # `finish` adds it

    def finish(self, routing: Routing) -> Routing:
        counts = routing.counts
        if self.training:
            terms = _WeighByStep.apply(
                routing.mean_scores, counts, self.pending_on(counts.device)["counts"], self.group
            )
        else:
            terms = routing.mean_scores * _relative(counts)
        loss = routing.mean_over_groups(terms)
        return replace(routing, balance_loss=loss, aux_loss=routing.aux_loss + self.balance_coef * loss)

    def tally(self, routing: Routing, mask: Tensor | None, settings: dict[str, Any]) -> dict[str, Tensor]:
        return {}  # `finish` has arranged it


def _relative(counts: Tensor) -> Tensor:
    return counts.shape[0] * counts / counts.sum().clamp(min=1)


def _over_ranks(counts: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    if is_distributed():
        dist.all_reduce(counts, group=group)
    return counts


class _WeighByStep(torch.autograd.Function):
    """The gradient takes the load as it is in the backward pass, since a checkpoint's recomputation sees no other."""

    @staticmethod
    def forward(ctx: Any, mean_scores: Tensor, counts: Tensor, total: Tensor, group: Any) -> Tensor:
        ctx.counts, ctx.total, ctx.group = counts, total, group
        return mean_scores * _relative(_over_ranks(counts + total, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        add_in_backward(ctx.total, ctx.counts, grad)
        return grad * _relative(_over_ranks(ctx.total.clone(), ctx.group)), None, None, None
