"""Torch's global precision settings, as the GEMM operators follow them."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.ops.limits import MAX_ROWS, at_most, check_rows, check_stack

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def autocast(caller: str, x: Tensor, *parameters: Tensor | None, plan: tuple[Tensor, ...] = ()) -> tuple[Any, ...]:
    """`x` and the parameters in the autocast dtype, where that is on. Routing weights do not come through here.

    The limits are checked before the casts, with those of the call's `plan` tensors.
    """
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return (x, *parameters)
    for indices in plan:
        at_most(caller, "the plan's number of slots or rows", indices.numel(), MAX_ROWS)
    if x.dim() == 2:
        check_rows(caller, *x.shape)
    for parameter in parameters:
        if parameter is not None and parameter.dim() == 3:
            check_stack(caller, parameter.shape)
    dtype = torch.get_autocast_dtype(device)
    return tuple(t.to(dtype) if t is not None and t.dtype in _CASTABLE else t for t in (x, *parameters))


def allows_tf32(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
