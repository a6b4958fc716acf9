"""Choosing each layer's degree of expert parallelism from its number of experts (Rajbhandari et al., 2022)."""

import math
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moe_kernels.experts import Experts
from moe_kernels.parallel.data_parallel import prepare_ddp
from moe_kernels.parallel.expert_parallel import ExpertParallel
from moe_kernels.parallel.groups import device_type_for, expert_mesh

Model = TypeVar("Model", bound=nn.Module)


def choose_degree(num_experts: int, world_size: int, *, max_degree: int | None = None) -> int:
    """The most ranks, up to `max_degree`, that divide both the experts and the world."""
    for name, size in {"num_experts": num_experts, "world_size": world_size, "max_degree": max_degree}.items():
        if size is not None and size < 1:
            raise ValueError(f"choose_degree: {name} must be positive, got {size}")
    common = math.gcd(num_experts, world_size)
    return max(degree for degree in range(1, min(common, max_degree or common) + 1) if common % degree == 0)


def parallelize(model: Model, *, max_degree: int | None = None, max_tokens: int | None = None) -> Model:
    """Replaces each `Experts` in `model` with an `ExpertParallel` of the degree that `choose_degree` gives it.

    Each run of that many consecutive ranks holds all of a layer's experts, so a `max_degree` of one node's GPUs keeps
    the exchanges inside nodes. Every rank must call it, before the optimiser is made. Returns `model`, ready for DDP.
    """
    paths = [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if path and isinstance(module, Experts) and not isinstance(module, ExpertParallel)
    ]
    if not paths:
        raise ValueError(f"parallelize: model must contain a plain Experts, got a {type(model).__name__} with none")
    world_size = dist.get_world_size()
    meshes: dict[int, DeviceMesh] = {}
    replaced: dict[int, ExpertParallel] = {}  # by id, so that tied experts stay tied and whole ones are freed in turn
    for path, identity in [(path, id(model.get_submodule(path))) for path in paths]:
        if identity not in replaced:
            experts = cast(Experts, model.get_submodule(path))
            degree = choose_degree(experts.num_experts, world_size, max_degree=max_degree)
            if degree not in meshes:
                ranks = torch.arange(world_size, device="cpu").view(-1, degree)
                meshes[degree] = expert_mesh(device_type_for(experts.w_up.device), ranks)
            replaced[identity] = ExpertParallel(experts, meshes[degree], max_tokens=max_tokens)
        model.set_submodule(path, replaced[identity])
    prepare_ddp(model)
    return model
