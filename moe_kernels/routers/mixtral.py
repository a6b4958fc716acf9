"""Dropless top-2 routing."""

from typing import Any

from moe_kernels.routers.base import Router, default_k


class MixtralRouter(Router):
    """Softmax over the chosen logits, with no capacity (Jiang et al., 2024).

    transformers' coefficient, 0.02, is for a loss that is k at perfect balance. Ours is 1 there, so it is 0.02 k.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, k: int | None = None, **settings: Any) -> None:
        k = default_k(2, num_experts) if k is None else k
        paper: dict[str, Any] = {"balance_coef": 0.02 * k}
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)


class JetMoERouter(Router):
    """Mixtral's routing with a z-loss (Shen et al., 2024). The coefficient, 0.01, is converted as Mixtral's is."""

    def __init__(self, hidden_size: int, num_experts: int, *, k: int | None = None, **settings: Any) -> None:
        k = default_k(2, num_experts) if k is None else k
        paper: dict[str, Any] = {"balance_coef": 0.01 * k, "z_coef": 0.001}
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)
