"""A whole Mixture-of-Experts layer."""

from typing import Any

import torch
from torch import Tensor, nn


class MoE(nn.Module):
    """Routes tokens to experts, and adds a shared expert if there is one.

    Args:
        router: one of `moe_kernels.routers`.
        experts: an `Experts`, or a module that stands in for one, such as `parallel.ExpertParallel`.
        shared: any module from [..., d] to [..., d]. Every token passes through it, unscaled: DeepSeekMoE's shared
            experts, or the fixed MLP of DeepSpeed-MoE's residual layer.
        shared_mix: "sum", or "learned" to weight the routed and shared outputs by a softmax of `mix(x)`.
    """

    def __init__(
        self, router: Any, experts: nn.Module, shared: nn.Module | None = None, *, shared_mix: str = "sum"
    ) -> None:
        super().__init__()
        num_experts, hidden_size = router.weight.shape
        for name, routed in (("num_experts", num_experts), ("hidden_size", hidden_size)):
            if getattr(experts, name, routed) != routed:
                raise ValueError(f"MoE: experts must have the router's {name}, {routed}, got {getattr(experts, name)}")
        if shared_mix not in ("sum", "learned"):
            raise ValueError(f"MoE: shared_mix must be 'sum' or 'learned', got {shared_mix!r}")
        if shared_mix == "learned" and shared is None:
            raise ValueError("MoE: shared_mix='learned' needs a shared expert")
        if getattr(experts, "batch_invariant", False):
            router.batch_invariant = True
        self.router, self.experts, self.shared = router, experts, shared
        self.mix = None
        if shared_mix == "learned":
            self.mix = nn.Linear(hidden_size, 2, device=router.weight.device, dtype=router.weight.dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the output [..., d] and the router's loss, which the caller adds to its own.

        `mask` [...] is true for real tokens. The others reach no routed expert, and count in no loss or capacity.
        """
        routing = self.router(x, mask)
        inputs = (x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), routing.experts, routing.weights, routing.plan)
        shared = self.shared
        if shared is None:
            return _shaped_like(self.experts(*inputs), x), routing.aux_loss
        if getattr(self.experts, "runs_alongside", False):  # the shared expert runs while tokens are in flight
            y, y_shared = self.experts(*inputs, alongside=lambda tokens: shared(tokens.view_as(x)))
        else:
            y, y_shared = self.experts(*inputs), shared(x)
        y = y.view_as(x)
        if self.mix is None:
            return y + y_shared, routing.aux_loss
        routed_share, shared_share = self.mix(x).softmax(-1).to(y.dtype).chunk(2, -1)
        return routed_share * y + shared_share * y_shared, routing.aux_loss


def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    if x.dim() == 2:
        return y
    # As in `matmul`, autograd is not told of the view: FSDP2 loses its hook on one that the caller changes in place.
    return torch.ops.aten._unsafe_view.default(y, x.shape) if y.requires_grad else y.view_as(x)
