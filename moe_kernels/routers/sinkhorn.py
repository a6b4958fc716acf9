"""Balancing each batch by Sinkhorn's iteration."""

from typing import Any

from moe_kernels.routers.base import Router


class SinkhornRouter(Router):
    """In training, chooses from logits shifted until all experts have the same total score (Clark et al., 2022).

    The weights are the raw scores, as in Megatron: sigmoid at k = 1, and softmax otherwise. Evaluation is plain top-k.
    """

    def __init__(self, hidden_size: int, num_experts: int, *, k: int = 1, **settings: Any) -> None:
        score = "sigmoid" if k == 1 else "softmax"
        megatron: dict[str, Any] = {"selection": "sinkhorn", "score": score, "normalize": "none", "balance_coef": 0.0}
        super().__init__(hidden_size, num_experts, k=k, **megatron | settings)
