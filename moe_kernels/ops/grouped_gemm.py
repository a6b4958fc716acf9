"""One matrix product for each expert, over rows in expert order."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.ops.library import fake, kernel, needs_grad, operator
from moe_kernels.ops.precision import allows_tf32, autocast
from moe_kernels.reference import experts as reference

_grouped_gemm = kernel("grouped_gemm")
_grouped_outer = kernel("grouped_outer")
_grouped_sum = kernel("grouped_sum")


@operator("grouped_gemm", reference.grouped_gemm)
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
    """`F.linear(rows[a:b], w[e], bias[e])` for each expert `e`, where `a, b = offsets[e], offsets[e + 1]`.

    Args:
        rows: [R, in].
        w: [E, out, in]. A transposed view is not copied.
        offsets: int32 [E + 1], from 0 and never decreasing, as in `Plan.offsets`.
        bias: [E, out].
        w_scale: the block scales of a float8 `w`, as `quantize_fp8` returns them. For inference only.
        batch_invariant: gives a row's output the same bits whatever the other rows.
        tile: forces one of `build_info()["tiles"]` on CUDA, for tests and sweeps.

    Returns:
        [R, out]. Rows past `offsets[E]` are zero.
    """
    tensors = autocast("grouped_gemm", rows, w, bias)
    options = (tile, allows_tf32(tensors[0]))
    if not needs_grad(*tensors):
        return _grouped_gemm(*tensors[:2], offsets, tensors[2], w_scale, *options, batch_invariant)
    if w_scale is not None:
        raise ValueError("grouped_gemm: w_scale is for inference and gives no gradient; call under torch.no_grad()")
    return _GroupedGemm.apply(*tensors, offsets, options, batch_invariant)


def is_transposed(w: Tensor) -> bool:
    """Whether a stack of matrices has its middle axis contiguous, and not its last. Its gradient then does too."""
    return w.stride(2) != 1 and w.stride(1) == 1


class _GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, options: tuple, batch_invariant: bool
    ) -> Tensor:
        out = _grouped_gemm(rows, w, offsets, bias, None, *options, batch_invariant)
        ctx.save_for_backward(rows if w.requires_grad else None, w, offsets)
        ctx.options = options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, w, offsets = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = grad_w = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = _grouped_gemm(grad, w.mT, offsets, None, None, *ctx.options)
        if ctx.needs_input_grad[1] and is_transposed(w):
            grad_w = _grouped_outer(rows, grad, offsets, *ctx.options).mT
        elif ctx.needs_input_grad[1]:
            grad_w = _grouped_outer(grad, rows, offsets, *ctx.options)
        if ctx.needs_input_grad[2]:
            grad_bias = _grouped_sum(grad, offsets)
        return grad_rows, grad_w, grad_bias, None, None, None


@fake("grouped_gemm")
def _(rows: Tensor, w: Tensor, *others: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], w.shape[1])


@fake("grouped_outer")
def _(left: Tensor, right: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    return left.new_empty(offsets.shape[0] - 1, left.shape[1], right.shape[1])


@fake("grouped_sum")
def _(rows: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(offsets.shape[0] - 1, rows.shape[1])
