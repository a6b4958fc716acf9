"""Mixture-of-Experts layers for PyTorch on hand-written CUDA and CPU kernels."""

from moe_kernels import parallel, routers
from moe_kernels.build import build_info
from moe_kernels.experts import Experts
from moe_kernels.fp8 import dequantize_fp8, quantize_fp8
from moe_kernels.layer import MoE
from moe_kernels.ops.experts import fused_experts
from moe_kernels.ops.grouped_gemm import grouped_gemm
from moe_kernels.ops.permute import capacity_gather, capacity_scatter, permute, unpermute
from moe_kernels.ops.plan import Plan, make_plan
from moe_kernels.ops.route import Routing, route
from moe_kernels.routers.update import update_routers
from moe_kernels.stats import RoutingStats

__all__ = [
    "Experts",
    "MoE",
    "Plan",
    "Routing",
    "RoutingStats",
    "build_info",
    "capacity_gather",
    "capacity_scatter",
    "dequantize_fp8",
    "fused_experts",
    "grouped_gemm",
    "make_plan",
    "parallel",
    "permute",
    "quantize_fp8",
    "route",
    "routers",
    "unpermute",
    "update_routers",
]
