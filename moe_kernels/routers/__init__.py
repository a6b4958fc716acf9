"""The balancing policies. Each is `(hidden_size, num_experts, **settings)`, and `Router` lists the settings."""

from moe_kernels.routers.base import Router
from moe_kernels.routers.deepseek import DeepSeekMoERouter, DeepSeekV2Router, DeepSeekV3Router
from moe_kernels.routers.deepspeed import DeepSpeedRouter
from moe_kernels.routers.expert_choice import ExpertChoiceRouter
from moe_kernels.routers.global_batch import GlobalBatchRouter
from moe_kernels.routers.gshard import GShardRouter, OpenMoERouter, STMoERouter, SwitchRouter
from moe_kernels.routers.hardware_aware import HardwareAwareRouter
from moe_kernels.routers.loss_free import LossFreeRouter
from moe_kernels.routers.mixtral import JetMoERouter, MixtralRouter
from moe_kernels.routers.multi_objective import MultiObjectiveRouter
from moe_kernels.routers.quantile import QuantileRouter
from moe_kernels.routers.sinkhorn import SinkhornRouter
from moe_kernels.routers.skywork import SkyworkRouter
from moe_kernels.routers.top_p import TopPRouter

__all__ = [
    "DeepSeekMoERouter",
    "DeepSeekV2Router",
    "DeepSeekV3Router",
    "DeepSpeedRouter",
    "ExpertChoiceRouter",
    "GShardRouter",
    "GlobalBatchRouter",
    "HardwareAwareRouter",
    "JetMoERouter",
    "LossFreeRouter",
    "MixtralRouter",
    "MultiObjectiveRouter",
    "OpenMoERouter",
    "QuantileRouter",
    "Router",
    "STMoERouter",
    "SinkhornRouter",
    "SkyworkRouter",
    "SwitchRouter",
    "TopPRouter",
]
