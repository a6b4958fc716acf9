"""Importing this module registers `experts_implementation="moe_kernels"` with transformers."""

from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moe_kernels.integrations.transformers.experts import NAME, experts_forward, fp8_experts_forward
from moe_kernels.integrations.transformers.reach import refuse_unreached_models
from moe_kernels.integrations.transformers.routers import load_balancing_state, replace_routers

__all__ = ["load_balancing_state", "replace_routers"]

ExpertsInterface.register(NAME, experts_forward)
FP8ExpertsInterface.register(NAME, fp8_experts_forward)
refuse_unreached_models()
