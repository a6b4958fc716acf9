"""The balancing step that follows each optimiser step."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.routers.base import Router


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@torch.no_grad()
def update_routers(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Moves the biases and adaptive coefficients of all routers in `model`. Call it once after each optimiser step.

    Under `torch.distributed`, the routers' counts are first summed over `group`, by default all ranks. It should hold
    the ranks that have these same layers and different tokens, and all of them must make the call. Nothing waits for
    the device.
    """
    routers = [module for module in model.modules() if isinstance(module, Router) and module.pending]
    totals = [total for router in routers for total in router.pending_on(_state_device(router)).values()]
    if is_distributed():
        _sum_over_ranks(totals, group)
    for router in routers:
        router.update(router.pending)
    if totals:
        torch._foreach_zero_(totals)


def _state_device(router: Router) -> torch.device:
    """Where the buffers are. FSDP may keep the weight on the CPU."""
    return next(router.buffers(), next(iter(router.pending.values()))).device


def _sum_over_ranks(totals: list[Tensor], group: "dist.ProcessGroup | None") -> None:
    """One collective for each dtype and device, whatever the number of layers."""
    alike: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for total in totals:
        alike.setdefault((total.dtype, total.device), []).append(total.view(-1))
    for parts in alike.values():
        joined = torch.cat(parts)
        dist.all_reduce(joined, group=group)
        torch._foreach_copy_(parts, list(joined.split([len(part) for part in parts])))
