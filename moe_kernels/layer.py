"""A whole Mixture-of-Experts layer."""

from typing import Any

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
        self.router, self.experts, self.shared = router, experts, shared
        self.mix = None
        if shared_mix == "learned":
            self.mix = nn.Linear(hidden_size, 2, device=router.weight.device, dtype=router.weight.dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the output [..., d] and the router's loss, which the caller adds to its own.

        `mask` [...] is true for real tokens. The others reach no routed expert, and count in no loss or capacity.
        """
        routing = self.router(x, mask)
        y = self.experts(x.reshape(-1, x.shape[-1]), routing.experts, routing.weights, routing.plan).view(x.shape)
        if self.mix is not None and self.shared is not None:
            routed_share, shared_share = self.mix(x).softmax(-1).to(y.dtype).chunk(2, -1)
            y = routed_share * y + shared_share * self.shared(x)
        elif self.shared is not None:
            y = y + self.shared(x)
        return y, routing.aux_loss
