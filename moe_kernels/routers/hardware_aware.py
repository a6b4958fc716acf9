"""Balancing what devices cost, and not what they count."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.routers.devices import default_devices
from moe_kernels.routers.loss_free import LossFreeRouter


class HardwareAwareRouter(LossFreeRouter):
    """The loss-free bias, driven by each device's measured cost. Device i holds the i-th equal run of experts.

    A device's cost is shared among its experts in proportion to their load, and those shares take the place of the
    counts. A slow device so ends with fewer tokens. A step with no recorded cost balances the counts.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, num_devices: int | None = None, **settings: Any) -> None:
        super().__init__(hidden_size, num_experts, **settings)
        self.num_devices = default_devices(num_experts) if num_devices is None else num_devices
        if self.num_devices < 1 or num_experts % self.num_devices:
            raise ValueError(f"router: num_devices must divide num_experts, {num_experts}, got {num_devices}")
        self.add_pending("cost", self.num_devices, dtype=torch.float32)

    def record_cost(self, cost: Tensor | Sequence[float]) -> None:
        """Adds `cost` [num_devices], in any unit, to this step's. Ranks are summed, so each may give only its own."""
        total = self.pending_on(self.bias.device)["cost"]
        cost = torch.as_tensor(cost).detach()
        if cost.shape != total.shape:
            raise ValueError(f"record_cost: cost must have shape [{self.num_devices}], got {list(cost.shape)}")
        total.add_(cost.to(total.device, non_blocking=total.is_cuda))

    def update(self, totals: dict[str, Tensor]) -> None:
        counts, cost = totals["counts"].view(self.num_devices, -1), totals["cost"][:, None]
        load = counts.sum(1, keepdim=True)
        shares = (cost * (counts / load).where(load > 0, 1 / counts.shape[1])).flatten()
        excess = self.num_experts * shares - cost.sum()
        by_cost = excess.where(excess.abs() > 1e-6 * cost.sum(), 0)  # what is left is rounding
        by_count = self.num_experts * counts.flatten() - counts.sum()
        self.bias.sub_(torch.where(cost.sum() > 0, by_cost.sign(), by_count.sign()), alpha=self.bias_rate)
