"""The three generations of DeepSeek's routing. Their shared experts are the `shared` module of `MoE`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router, default_k
from moe_kernels.routers.devices import default_devices, device_limit, device_losses
from moe_kernels.routers.loss_free import LossFreeRouter


class DeepSeekMoERouter(Router):
    """Many small experts at their raw probabilities, balanced within each sequence (Dai et al., 2024)."""

    def __init__(self, hidden_size: int, num_experts: int, *, k: int | None = None, **settings: Any) -> None:
        k = default_k(6, num_experts) if k is None else k
        paper: dict[str, Any] = {"normalize": "none", "balance_coef": 0.001, "loss_group_size": "sequence"}
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)


class DeepSeekV2Router(DeepSeekMoERouter):
    """Keeps each token on 3 of 8 devices, and balances experts, devices and traffic (DeepSeek-AI, 2024).

    In training each device is capped at the mean load and drops its lowest scores, but never those of a random
    `exempt_share` of the sequences: 0.1, or none under a priority by position. Evaluation is dropless.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        *,
        k: int | None = None,
        device_coef: float = 0.05,
        communication_coef: float = 0.02,
        exempt_share: float | None = None,
        **settings: Any,
    ) -> None:
        k = default_k(6, num_experts) if k is None else k
        paper: dict[str, Any] = {
            **device_limit(num_experts, k, 3, settings.pop("expert_groups", default_devices(num_experts))),
            "group_top": 1,
            "balance_coef": 0.003,
            "capacity_factor": 1.0,
            "eval_capacity_factor": math.inf,
            "pool_capacity": True,
            "priority": "weight",
        }
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)
        by_position = self.settings["priority"] in ("choice", "token", "prefix")
        if exempt_share is None:
            exempt_share = 0.0 if by_position else 0.1
        if not 0 <= exempt_share <= (0 if by_position else 1):
            raise ValueError(
                f"router: exempt_share must be from 0 to 1, and 0 under a priority by position, got {exempt_share}"
            )
        self.device_coef, self.communication_coef, self.exempt_share = device_coef, communication_coef, exempt_share

    def settings_for(self, logits: Tensor, sequence: int) -> dict[str, Any]:
        settings = super().settings_for(logits, sequence)
        if self.training and self.exempt_share and settings["capacity"] is not None:
            draws = torch.rand(logits.shape[0] // torch.sym_max(sequence, 1), 1, device=logits.device)
            settings["exempt"] = (draws < self.exempt_share).expand(-1, sequence).flatten()
        return settings

    def finish(self, routing: Routing) -> Routing:
        losses = device_losses(routing, self.device_coef, self.communication_coef, self.settings["groups_kept"])
        return replace(routing, aux_loss=routing.aux_loss + losses)


class DeepSeekV3Router(LossFreeRouter):
    """Sigmoid scores, 4 of 8 expert groups, a balancing bias and a slight sequence-wise loss (DeepSeek-AI, 2024)."""

    def __init__(self, hidden_size: int, num_experts: int, *, k: int | None = None, **settings: Any) -> None:
        k = default_k(8, num_experts) if k is None else k
        paper: dict[str, Any] = {"scale": 2.5, "balance_coef": 0.0001, "loss_group_size": "sequence"}
        paper |= device_limit(num_experts, k, 4, settings.pop("expert_groups", default_devices(num_experts)))
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)
