"""DeepSpeed-MoE."""

from typing import Any

from moe_kernels.routers.base import Router


class DeepSpeedRouter(Router):
    """DeepSpeed's three gates, chosen by k (Rajbhandari et al., 2022).

    Top-1 drops at random, top-2 samples its second expert, and a larger k drops the lightest slots. With `reroute=n`, a
    token that did not fit tries its n next-best experts. For the residual layer, give `MoE` a `shared` module.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, k: int = 1, **settings: Any) -> None:
        library: dict[str, Any] = {"capacity_factor": 1.0, "min_capacity": 4}
        if k == 1:
            library |= {"priority": "random", "loss_counts": "first"}
        elif k == 2:
            library |= {"normalize": "after_drop", "selection": "gumbel_second", "loss_counts": "first"}
        else:
            library |= {"normalize": "after_drop", "priority": "weight"}
        super().__init__(hidden_size, num_experts, k=k, **library | settings)
