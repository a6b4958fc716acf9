"""Balancing by a bias that steers the choices, with no loss."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.routers.base import Router


class BiasedRouter(Router):
    """Sigmoid scores and a bias that starts at 0. A subclass says how `update` moves it."""

    bias: Tensor

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        paper: dict[str, Any] = {"score": "sigmoid", "balance_coef": 0.0}
        super().__init__(hidden_size, num_experts, **paper | settings)
        self.bias = torch.zeros(num_experts, dtype=torch.float32, device=self.weight.device)


class LossFreeRouter(BiasedRouter):
    """After each step, the bias of an expert above the mean load falls by `bias_rate`, and that of one below it rises
    (Wang et al., 2024). Choices are counted before any drops.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, bias_rate: float = 0.001, **settings: Any) -> None:
        super().__init__(hidden_size, num_experts, **settings)
        self.bias_rate = bias_rate
        self.add_pending("counts", num_experts)

    def update(self, totals: dict[str, Tensor]) -> None:
        counts = totals["counts"]
        self.bias.add_((counts.sum() - self.num_experts * counts).sign(), alpha=self.bias_rate)
