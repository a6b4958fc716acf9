"""Moving tokens into expert order or capacity buffers, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.ops.library import fake, kernel, needs_grad, operator
from moe_kernels.ops.plan import Plan
from moe_kernels.reference import permute as reference

_permute = kernel("permute")
_unpermute = kernel("unpermute")
_unpermute_backward = kernel("unpermute_backward")


def permute(x: Tensor, plan: Plan) -> Tensor:
    """Copies each token of `x` [T, d] to its rows. Returns [plan.num_rows, d]; rows past `offsets[E]` are zero."""
    return _permute_op(x, plan.row_of_slot, plan.slot_of_row)


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Sums each token's rows, times `weights` [T, k] if given, in fp32 and in the order of choices. Returns [T, d]."""
    return _unpermute_op(rows, plan.row_of_slot, plan.slot_of_row, weights)


def capacity_scatter(x: Tensor, plan: Plan) -> Tensor:
    """Copies each token of `x` [T, d] to its places in a buffer [E, G * capacity, d]. Unused places are zero."""
    return _scatter_op(x, *_places("capacity_scatter", plan))


def capacity_gather(buf: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Sums each token's places in `buf` [E, G * capacity, d], as `unpermute` sums its rows. Returns [T, d]."""
    return _gather_op(buf, *_places("capacity_gather", plan), weights)


def _places(caller: str, plan: Plan) -> tuple[Tensor, Tensor]:
    if plan.place_of_slot is None or plan.slot_of_place is None:
        raise ValueError(f"{caller}: plan must be made with a capacity, and with neither pool_capacity nor exempt")
    return plan.place_of_slot, plan.slot_of_place


@operator("permute", reference.permute)
def _permute_op(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return (_Permute.apply if needs_grad(x) else _permute)(x, row_of_slot, slot_of_row)


@operator("unpermute", reference.unpermute)
def _unpermute_op(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, weights: Tensor | None = None) -> Tensor:
    return (_Unpermute.apply if needs_grad(rows, weights) else _unpermute)(rows, row_of_slot, slot_of_row, weights)


@operator("capacity_scatter", reference.capacity_scatter)
def _scatter_op(x: Tensor, place_of_slot: Tensor, slot_of_place: Tensor) -> Tensor:
    return _permute_op(x, place_of_slot, slot_of_place)


@operator("capacity_gather", reference.capacity_gather)
def _gather_op(buf: Tensor, place_of_slot: Tensor, slot_of_place: Tensor, weights: Tensor | None = None) -> Tensor:
    return _unpermute_op(buf, place_of_slot, slot_of_place, weights)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot, slot_of_row)
        return _permute(x, row_of_slot, slot_of_row)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _unpermute(grad, *ctx.saved_tensors, None), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, weights: Tensor | None) -> Tensor:
        ctx.weights_need_grad = weights is not None and weights.requires_grad
        ctx.save_for_backward(row_of_slot, slot_of_row, weights, rows if ctx.weights_need_grad else None)
        return _unpermute(rows, row_of_slot, slot_of_row, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows_need_grad = ctx.needs_input_grad[0]
        grad_rows, grad_weights = _unpermute_backward(grad, *ctx.saved_tensors, rows_need_grad)
        return grad_rows if rows_need_grad else None, None, None, grad_weights if ctx.weights_need_grad else None


@fake("permute")
def _(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return x.new_empty(*slot_of_row.shape, x.shape[1])


@fake("unpermute")
def _(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(row_of_slot.shape[0], rows.shape[-1])


@fake("unpermute_backward")
def _(
    grad: Tensor,
    row_of_slot: Tensor,
    slot_of_row: Tensor,
    weights: Tensor | None,
    rows: Tensor | None,
    rows_need_grad: bool,
) -> tuple[Tensor, Tensor]:
    weights_dtype = torch.float32 if weights is None else weights.dtype
    return (
        grad.new_empty((*slot_of_row.shape, grad.shape[1]) if rows_need_grad else (0,)),
        grad.new_empty((0,) if rows is None else row_of_slot.shape, dtype=weights_dtype),
    )
