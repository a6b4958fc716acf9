"""Skywork-MoE."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router
from moe_kernels.routers.capacity import CapacityFactor


class SkyworkRouter(Router):
    """Standardised logits, and a loss whose coefficient follows the layer's drop rate (Wei et al., 2024).

    The loss is the paper's sum of (1 / E - mean score)^2, or under `squared_loss=False` the usual balance loss, which
    pushes about E / 2 times harder. The buffer `coef` starts at `max_coef`, and each step moves it to
    `momentum * coef + (1 - momentum) * min(sensitivity * drop rate, max_coef)`. With no capacity, the drop rate is what
    `nominal_capacity_factor` would drop.
    """

    coef: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        *,
        max_coef: float = 0.01,
        sensitivity: float = 0.2,
        momentum: float = 0.99,
        nominal_capacity_factor: float = 1.25,
        squared_loss: bool = True,
        **settings: Any,
    ) -> None:
        paper: dict[str, Any] = {"logit_std": 1.0, "balance_coef": 0.0}
        super().__init__(hidden_size, num_experts, **paper | settings)
        self.max_coef, self.sensitivity, self.momentum = max_coef, sensitivity, momentum
        self.squared_loss = squared_loss
        self._nominal = CapacityFactor("nominal_capacity_factor", nominal_capacity_factor)
        self.register_buffer("coef", torch.full((), max_coef, dtype=torch.float32, device=self.weight.device))
        self.add_pending("dropped")
        self.add_pending("offered")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.coef.fill_(self.max_coef)

    def finish(self, routing: Routing) -> Routing:
        loss = routing.balance_loss
        if self.squared_loss:
            loss = routing.mean_over_groups((routing.mean_scores - 1 / self.num_experts).square())
        # A copy, because DDP rewrites buffers at each forward pass, perhaps before this one's backward pass.
        return replace(routing, aux_loss=routing.aux_loss + self.coef.clone() * loss)

    def tally(self, routing: Routing, mask: Tensor | None, settings: dict[str, Any]) -> dict[str, Tensor]:
        if settings["capacity"] is None:
            nominal = self._nominal.slots(routing.choices.numel(), self.num_experts)
            dropped = (routing.counts - nominal).clamp(min=0).sum()
        else:
            lost = (routing.choices >= 0) & (routing.experts < 0)
            dropped = (lost if mask is None else lost & mask[:, None]).sum()
        return {"dropped": dropped, "offered": routing.counts.sum()}

    def update(self, totals: dict[str, Tensor]) -> None:
        dropped, offered = totals["dropped"], totals["offered"]
        target = (self.sensitivity * (dropped / offered).float()).clamp(max=self.max_coef)
        self.coef.lerp_(target.where(offered > 0, self.coef), 1 - self.momentum)
