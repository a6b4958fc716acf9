"""Torch's global precision settings, as the GEMM operators follow them."""

from typing import Any

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def autocast(x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """`x` and the parameters in the autocast dtype, where that is on. Routing weights do not come through here."""
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return (x, *parameters)
    dtype = torch.get_autocast_dtype(device)
    return tuple(t.to(dtype) if t is not None and t.dtype in _CASTABLE else t for t in (x, *parameters))


def allows_tf32(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
