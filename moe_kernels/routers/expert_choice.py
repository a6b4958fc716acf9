"""Experts choose tokens."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router


class ExpertChoiceRouter(Router):
    """Each expert takes the tokens that score it highest, up to its capacity (Zhou et al., 2022). Not causal.

    k is the mean number of experts a token. One token may get from none to all, so the routing has E columns, from its
    best expert down, with -1 for those that passed it over. `choices` and `counts` are what the experts took.
    """

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        paper: dict[str, Any] = {"capacity_factor": 1.0, "priority": "weight", "normalize": "none", "balance_coef": 0.0}
        super().__init__(hidden_size, num_experts, **paper | settings)

    def settings_for(self, logits: Tensor, sequence: int) -> dict[str, Any]:
        return super().settings_for(logits, sequence) | {"k": self.num_experts}

    def finish(self, routing: Routing) -> Routing:
        return replace(routing, choices=routing.experts, counts=routing.plan.offsets.diff().long())
