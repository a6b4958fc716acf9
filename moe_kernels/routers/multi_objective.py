"""Balancing compute, communication and memory together."""

from dataclasses import replace
from typing import Any

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router
from moe_kernels.routers.devices import default_devices, device_losses


class MultiObjectiveRouter(Router):
    """One setting for each resource, over `expert_groups` devices.

    Compute: `balance_coef` evens out experts, and `device_coef` devices. Communication: `communication_coef` evens out
    the tokens that devices receive, and `groups_kept` bounds a token's devices. Memory: `capacity_factor` bounds each
    expert's rows, and overflow tries `reroute` more experts before it is dropped.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        *,
        device_coef: float = 0.05,
        communication_coef: float = 0.02,
        **settings: Any,
    ) -> None:
        ours: dict[str, Any] = {"capacity_factor": 1.25, "reroute": 2, "loss_counts": "choices"}
        settings["expert_groups"] = settings.get("expert_groups") or default_devices(num_experts)
        super().__init__(hidden_size, num_experts, **ours | settings)
        self.device_coef, self.communication_coef = device_coef, communication_coef

    def finish(self, routing: Routing) -> Routing:
        reach = self.settings.get("groups_kept") or min(self.k, self.settings["expert_groups"])
        losses = device_losses(routing, self.device_coef, self.communication_coef, reach)
        return replace(routing, aux_loss=routing.aux_loss + losses)
