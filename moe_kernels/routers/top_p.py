"""A variable number of experts a token."""

from typing import Any

from moe_kernels.routers.base import Router, default_k


class TopPRouter(Router):
    """A token takes experts until their probabilities sum to `top_p`, and at most k (Huang et al., 2024).

    Unused choices are -1 and cost nothing. The entropy loss keeps tokens from spreading out to take more experts.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, k: int | None = None, **settings: Any) -> None:
        k = default_k(8, num_experts) if k is None else k
        paper: dict[str, Any] = {"top_p": 0.4, "normalize": "none", "entropy_coef": 0.0001, "loss_counts": "choices"}
        super().__init__(hidden_size, num_experts, k=k, **paper | settings)
