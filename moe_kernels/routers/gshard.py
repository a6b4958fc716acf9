"""GShard, and the policies that grew from it: Switch, ST-MoE and OpenMoE."""

from typing import Any

from moe_kernels.routers.base import Router, default_k


class GShardRouter(Router):
    """Top-2 routing with a capacity for each group of tokens (Lepikhin et al., 2020).

    In training, the second choice is offered with probability twice its normalised weight. A group is a sequence.
    """

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        groups = settings.get("capacity_group_size", "sequence")
        paper: dict[str, Any] = {
            "capacity_factor": 1.0,
            "capacity_group_size": groups,
            "loss_group_size": groups,
            "keep_threshold": 0.5,
            "loss_counts": "first",
        }
        super().__init__(hidden_size, num_experts, **paper | settings)


class SwitchRouter(Router):
    """Top-1 routing with a capacity limit (Fedus et al., 2021).

    The weight is the raw probability: normalised, it would be 1, and the task loss could not train the router.
    """

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        paper: dict[str, Any] = {
            "k": 1,
            "capacity_factor": 1.25,
            "priority": "token",
            "jitter": 0.01,
            "loss_counts": "first",
        }
        super().__init__(hidden_size, num_experts, **paper | settings)


class STMoERouter(GShardRouter):
    """GShard with a z-loss, and with more capacity in evaluation than in training (Zoph et al., 2022).

    The paper's factors, 1.25 and 2, leave out k. At k = 2 they are 0.625 and 1 here. Another `capacity_factor` keeps
    that proportion unless `eval_capacity_factor` is given.
    """

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        k = settings.get("k") or default_k(2, num_experts)
        factor = settings.get("capacity_factor", 1.25 / k)
        paper: dict[str, Any] = {
            "capacity_factor": factor,
            "eval_capacity_factor": factor * 2 / 1.25 if factor and settings.get("capacity") is None else None,
            "keep_threshold": 0.2,
            "z_coef": 0.001,
        }
        super().__init__(hidden_size, num_experts, **paper | settings)


class OpenMoERouter(GShardRouter):
    """ST-MoE's losses under a causal capacity that does not starve the end of a sequence.

    OpenMoE (Xue et al., 2024) found that late tokens are dropped most. The remedy is ours: position t of S may fill an
    expert only to ceil(capacity * t / S) + `prefix_slack`, which keeps room for what follows.
    """

    def __init__(self, hidden_size: int, num_experts: int, **settings: Any) -> None:
        ours: dict[str, Any] = {"capacity_factor": 1.25, "priority": "prefix", "keep_threshold": 0.0, "z_coef": 0.001}
        super().__init__(hidden_size, num_experts, **ours | settings)
