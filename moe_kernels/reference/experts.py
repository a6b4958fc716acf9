"""Reference for `moe_kernels.ops.grouped_gemm` and `moe_kernels.ops.experts`."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.fp8 import dequantize_fp8
from moe_kernels.reference.permute import permute, unpermute

UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
GATED: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": UNGATED["gelu"],
    "geglu_tanh": UNGATED["gelu_tanh"],
    "swiglu_oai": lambda x: x * torch.sigmoid(1.702 * x),
}


def activate(pre: Tensor, activation: str, limit: float | None = None) -> Tensor:
    if activation in UNGATED:
        return UNGATED[activation](pre)
    if activation == "swiglu_oai":
        gate, up, limit, up_shift = pre[..., ::2], pre[..., 1::2], limit or 7.0, 1
    else:
        (gate, up), up_shift = pre.chunk(2, dim=-1), 0
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return GATED[activation](gate) * (up + up_shift if up_shift else up)


def grouped_gemm(
    rows: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    w_scale: Tensor | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    matrices = (w if w_scale is None else dequantize_fp8(w, w_scale, rows.dtype)).unbind()
    bounds = offsets.tolist()
    products = [
        F.linear(rows[begin:end], matrices[expert], None if bias is None else bias[expert])
        for expert, (begin, end) in enumerate(pairwise(bounds))
    ]
    return F.pad(torch.cat(products), (0, 0, 0, len(rows) - bounds[-1]))


def fused_experts(
    x: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    offsets: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    w_up_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    activation: str = "swiglu",
    limit: float | None = None,
    batch_invariant: bool = False,
    tile: str | None = None,
) -> Tensor:
    pre = grouped_gemm(permute(x, row_of_slot, slot_of_row), w_up, offsets, b_up, w_scale=w_up_scale)
    rows = grouped_gemm(activate(pre, activation, limit), w_down, offsets, b_down, w_scale=w_down_scale)
    return unpermute(rows, row_of_slot, slot_of_row, weights)
