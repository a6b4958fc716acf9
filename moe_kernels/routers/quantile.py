"""Quantile balancing."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.ops.margin_histogram import margin_histogram
from moe_kernels.ops.route import Routing
from moe_kernels.routers.loss_free import BiasedRouter


class QuantileRouter(BiasedRouter):
    """Sets each bias to the value at which its expert would have won k / E of the last step's tokens (Kimi K3).

    There is no step size and no loss. The value is read from a histogram of `bins` bins for each expert.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, bins: int = 1000, **settings: Any) -> None:
        super().__init__(hidden_size, num_experts, **settings)
        if not 1 <= bins <= 1 << 16:
            raise ValueError(f"router: bins must be from 1 to {1 << 16}, got {bins}")
        self.bins = bins
        if self.k < num_experts:  # else there is nothing to balance
            self.add_pending("histogram", num_experts, bins)

    def tally(self, routing: Routing, mask: Tensor | None, settings: dict[str, Any]) -> dict[str, Tensor]:
        scoring = settings["score"], settings.get("logit_std", 0.0)
        return {"histogram": margin_histogram(routing.logits, self.bias, routing.choices, mask, self.bins, *scoring)}

    def update(self, totals: dict[str, Tensor]) -> None:
        # Counts are multiplied by E, which makes the target, tokens * k / E, an integer.
        histogram = totals["histogram"] * self.num_experts
        running = histogram.cumsum(1)
        target = running[:, -1:] // self.num_experts * self.k
        found = torch.searchsorted(running, target)
        beyond = (running.gather(1, found) - target).float() / histogram.gather(1, found).float()
        low, high = self.bias.min() - 1, self.bias.max() + 1
        quantile = (found + 1 - beyond - self.bins / 2) * ((high - low) / self.bins)  # from the middle of the range
        self.bias.copy_((quantile - quantile.mean()).where(target > 0, self.bias[:, None]).flatten())
