"""The router's projection, whose result is fp32 whatever the dtypes of its operands and whatever autocast says."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.ops.grouped_gemm import grouped_gemm
from moe_kernels.ops.library import fake, kernel, needs_grad, operator
from moe_kernels.reference import project as reference

_project_on_cpu = kernel("project")


@operator("project", reference.project)
def project(x: Tensor, weight: Tensor, batch_invariant: bool = False) -> Tensor:
    """`x` [..., d] times the transpose of `weight` [E, d]."""
    if weight.dim() != 2:
        raise ValueError(f"router: weight must have shape [experts, hidden_size], got {list(weight.shape)}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"router: x must have shape [..., hidden_size = {weight.shape[1]}], got {list(x.shape)}")
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _project(x, weight, batch_invariant)
    return _project(x, weight, batch_invariant)


def _project(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    if x.dtype == weight.dtype == torch.float32 and not batch_invariant:
        return F.linear(x, weight)
    multiply = _Project.apply if needs_grad(x, weight) else _widened
    if x.dim() == 2:
        return multiply(x, weight, batch_invariant)
    logits = multiply(x.reshape(-1, x.shape[-1]), weight, batch_invariant)
    return logits.view(*x.shape[:-1], weight.shape[0])


def _has_fast_path(x: Tensor, weight: Tensor) -> bool:
    return x.is_cuda and x.dtype == weight.dtype and x.element_size() == 2


def _widened(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    if x.is_cpu and x.dtype == weight.dtype != torch.float64:  # no fp32 copy of the weight
        return _project_on_cpu(x, weight, batch_invariant)
    if batch_invariant:  # torch's product picks its kernel by the batch
        one_group = torch.arange(2, dtype=torch.int32, device=x.device) * x.shape[0]
        return grouped_gemm(x.float(), weight.float()[None], one_group, batch_invariant=True)
    if _has_fast_path(x, weight):  # tensor cores, whose fp32 sums are stored unrounded
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x.float(), weight.float())


class _Project(torch.autograd.Function):
    """Saves `x` itself, which the experts save too, and not an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _widened(x, weight, batch_invariant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dtype = x.dtype if _has_fast_path(x, weight) else torch.float32
        grad = grad.to(dtype)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = (grad @ weight.to(dtype)).to(x.dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = (grad.T @ x.to(dtype)).to(weight.dtype)
        return grad_x, grad_weight, None


@fake("project")
def _(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
