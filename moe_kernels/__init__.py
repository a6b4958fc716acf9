"""Mixture-of-Experts layers for PyTorch on hand-written CUDA and CPU kernels."""

from moe_kernels.build import build_info
from moe_kernels.ops.permute import capacity_gather, capacity_scatter, permute, unpermute
from moe_kernels.ops.plan import Plan

__all__ = [
    "Plan",
    "build_info",
    "capacity_gather",
    "capacity_scatter",
    "permute",
    "unpermute",
]
