"""Averaging the experts' gradients, and clipping and stepping a model whose parameters lie on different meshes."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class AverageGradient(torch.autograd.Function):
    """Passes a rank's experts through, and makes their gradient that of the mean of the losses of the ranks of `mesh`.

    The exchange has summed it along the mesh's last dimension already. A first dimension holds replicas.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh, on_gradient: Callable[[], None]) -> Tensor:
        ctx.mesh, ctx.on_gradient = mesh, on_gradient
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.on_gradient()
        mesh = ctx.mesh
        grad = grad.contiguous().div_(mesh.size())  # in place: the experts' backward pass made it for us alone
        if mesh.ndim == 2 and mesh.size(0) > 1:
            dist.all_reduce(grad, group=mesh.get_group(0))
        return grad, None, None


def parameter_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Optimiser groups that keep DTensors apart from plain tensors, as `foreach` and `fused` optimisers demand."""
    return [{"params": members} for members in _grouped(parameters, lambda p: isinstance(p, DTensor))]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of plain parameters and DTensors on any meshes.

    Each shard and each replicated gradient counts once. Every rank must call it, and gets the whole model's norm.
    """
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be positive, got {norm_type}")
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    groups = _grouped((p for p in parameters if p.grad is not None), _layout)
    norms = [torch.nn.utils.get_total_norm([cast(Tensor, p.grad) for p in group], norm_type) for group in groups]
    whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
    total = torch.nn.utils.get_total_norm(whole, norm_type, error_if_nonfinite)
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def _layout(tensor: Tensor) -> Hashable:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def _grouped(tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> list[list[Tensor]]:
    alike: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault(key(tensor), []).append(tensor)
    return list(alike.values())
