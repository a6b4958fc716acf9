"""Expert parallelism, and its place beside DDP and FSDP2, on `torch.distributed`.

Names are imported at first use: DTensor takes a second to load, and some builds of torch lack it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moe_kernels.parallel.data_parallel import prepare_ddp as prepare_ddp
    from moe_kernels.parallel.data_parallel import prepare_fsdp as prepare_fsdp
    from moe_kernels.parallel.degree import choose_degree as choose_degree
    from moe_kernels.parallel.degree import parallelize as parallelize
    from moe_kernels.parallel.expert_parallel import ExpertParallel as ExpertParallel
    from moe_kernels.parallel.gradients import clip_grad_norm_ as clip_grad_norm_
    from moe_kernels.parallel.gradients import parameter_groups as parameter_groups
    from moe_kernels.parallel.placement import Placement as Placement

_MODULE_OF = {
    "ExpertParallel": "expert_parallel",
    "Placement": "placement",
    "choose_degree": "degree",
    "clip_grad_norm_": "gradients",
    "parallelize": "degree",
    "parameter_groups": "gradients",
    "prepare_ddp": "data_parallel",
    "prepare_fsdp": "data_parallel",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
