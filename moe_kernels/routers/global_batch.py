"""A balance loss over the whole optimiser step."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from moe_kernels.ops.route import Routing
from moe_kernels.routers.base import Router
from moe_kernels.routers.update import is_distributed


class GlobalBatchRouter(Router):
    """Weighs this batch's scores by the load of all ranks, over this step's micro-batches so far (Qiu et al., 2025).

    Single sequences may then prefer some experts. In training, each call sums E counts over `group`, by default all
    ranks. An earlier micro-batch counts once its backward pass has run, until `update_routers`.
    """

    def __init__(
        self, hidden_size: int, num_experts: int, *, group: "dist.ProcessGroup | None" = None, **settings: Any
    ) -> None:
        super().__init__(hidden_size, num_experts, **settings)
        self.group = group
        self.add_pending("counts", num_experts)

    def settings_for(self, logits: Tensor, sequence: int) -> dict[str, Any]:
        return super().settings_for(logits, sequence) | {"balance_coef": 0.0}  # `finish` adds it

    def finish(self, routing: Routing) -> Routing:
        counts = routing.counts
        if self.training:
            counts = counts + self.pending_on(counts.device)["counts"]
            if is_distributed():
                dist.all_reduce(counts, group=self.group)
        loss = routing.mean_over_groups(routing.mean_scores * (self.num_experts * counts / counts.sum().clamp(min=1)))
        return replace(routing, balance_loss=loss, aux_loss=routing.aux_loss + self.balance_coef * loss)
