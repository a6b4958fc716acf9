"""Liger-Kernel's Triton experts. They tune themselves at the first call for each pair of widths."""

from collections.abc import Callable

from torch import Tensor

from ..workload import Workload


def experts(work: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    w_up, w_down = work.parameters.values()
    return lambda x, ids, weights: LigerFusedMoEFunction.apply(x, w_up, w_down, ids.int(), weights)
