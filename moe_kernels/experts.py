"""The parameters of a layer's experts."""

import torch
from torch import Tensor, nn

from moe_kernels.ops.experts import fused_experts
from moe_kernels.ops.plan import Plan
from moe_kernels.reference.experts import GATED, UNGATED


class Experts(nn.Module):
    """`num_experts` MLPs from `hidden_size` to `expert_size` and back, stacked as `fused_experts` takes them.

    `activation`, `limit` and `batch_invariant` are those of `fused_experts`. Each matrix is initialised as
    `nn.Linear`'s is, and the biases to zero.
    """

    b_up: nn.Parameter | None
    b_down: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        expert_size: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        limit: float | None = None,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("num_experts", num_experts), ("hidden_size", hidden_size), ("expert_size", expert_size)):
            if size < 1:
                raise ValueError(f"Experts: {name} must be positive, got {size}")
        if activation not in GATED and activation not in UNGATED:
            raise ValueError(f"Experts: activation must be one of {', '.join(GATED | UNGATED)}, got {activation!r}")
        self.num_experts, self.hidden_size, self.expert_size = num_experts, hidden_size, expert_size
        self.activation, self.limit, self.batch_invariant = activation, limit, batch_invariant

        def stack(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        pre_size = 2 * expert_size if activation in GATED else expert_size
        self.w_up, self.w_down = stack(pre_size, hidden_size), stack(hidden_size, expert_size)
        self.register_parameter("b_up", stack(pre_size) if bias else None)
        self.register_parameter("b_down", stack(hidden_size) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.w_up, self.w_down):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        for bias in (self.b_up, self.b_down):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, plan: Plan | None = None) -> Tensor:
        """Takes `x` [T, d] and the ids and weights [T, k] of a `Routing`, with its plan if there is one."""
        return fused_experts(
            x,
            experts,
            weights,
            self.w_up,
            self.w_down,
            activation=self.activation,
            b_up=self.b_up,
            b_down=self.b_down,
            plan=plan,
            batch_invariant=self.batch_invariant,
            limit=self.limit,
        )

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.expert_size}"
        return f"{sizes}, activation={self.activation!r}, bias={self.b_up is not None}"
