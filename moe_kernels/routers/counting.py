"""Adds to a router's totals in the backward pass. Checkpointing repeats the forward pass, but never that."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("moe_kernels::_add_after", mutates_args=["total"])
def _add_after(total: Tensor, amount: Tensor, gradients: list[Tensor]) -> None:
    total.add_(amount)


def add_in_backward(total: Tensor, amount: Tensor, *gradients: Tensor) -> None:
    """A compiler moves what depends on no gradient into the forward pass, where other batches' counts are missing."""
    if torch.compiler.is_compiling():
        _add_after(total, amount, list(gradients))
    else:
        total.add_(amount)


class CountInBackward(torch.autograd.Function):
    """Passes the weights and the loss through, and adds `amount` to `total` when their gradients come back."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, aux_loss: Tensor, total: Tensor, amount: Tensor) -> tuple[Tensor, Tensor]:
        ctx.total, ctx.amount = total, amount  # not saved tensors: other micro-batches change `total` meanwhile
        return weights.detach(), aux_loss.detach()

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor, grad_aux_loss: Tensor) -> tuple[Tensor | None, ...]:
        add_in_backward(ctx.total, ctx.amount, grad_weights, grad_aux_loss)
        return grad_weights, grad_aux_loss, None, None
