"""Fitting expert-parallel layers into DDP and FSDP2, which look after all the other parameters."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from moe_kernels.parallel.expert_parallel import ExpertParallel
from moe_kernels.parallel.groups import expert_mesh


def prepare_ddp(model: nn.Module) -> None:
    """Leaves the `ExpertParallel` layers to average their own gradients. Call it on the module that DDP will wrap.

    A layer whose 1-D group is part of the world is taken to be replicated on the rest, and gets new parameters.
    """
    _find_replicas(
        [layer for layer in _layers(model) if layer.mesh.ndim == 1 and layer.mesh.size() < dist.get_world_size()]
    )
    experts = {parameter for layer in _layers(model) for parameter in layer.parameters()}
    names = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in experts}
    names.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    # DDP has no public way to leave parameters out.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))


def prepare_fsdp(model: nn.Module, *, mp_policy: MixedPrecisionPolicy | None = None, **options: Any) -> None:
    """Shards each `ExpertParallel` layer over its replicas. Call it before `fully_shard` on the rest of the model.

    `mp_policy` and `options` are those of `fully_shard`. A 1-D group is taken to be replicated on all other ranks.
    """
    layers = [layer for layer in _layers(model) if not isinstance(layer, FSDPModule)]
    # Casting the inputs would round the routing weights, and the enclosing module has cast x.
    policy = replace(mp_policy or MixedPrecisionPolicy(), cast_forward_inputs=False)
    for layer in layers:
        if layer.mesh.ndim == 2 and not layer.mesh.mesh_dim_names:
            raise ValueError("prepare_fsdp: a 2-D mesh of an ExpertParallel must have mesh_dim_names, got none")
    _find_replicas([layer for layer in layers if layer.mesh.ndim == 1])
    for layer in layers:
        _shard_over_replicas(layer, mp_policy=policy, **options)


def _shard_over_replicas(layer: ExpertParallel, **options: Any) -> None:
    replicas, row = (layer.mesh[name] for name in layer.mesh.mesh_dim_names or ())
    _move_to_mesh(layer, row)
    # A rank may hold fewer experts than there are replicas, but FSDP can split other dimensions only evenly.
    dim = 0 if any(parameter.shape[1] % replicas.size() for parameter in layer.parameters()) else 1
    fully_shard(layer, mesh=replicas, shard_placement_fn=lambda _: Shard(dim), **options)


def _layers(model: nn.Module) -> list[ExpertParallel]:
    return [module for module in model.modules() if isinstance(module, ExpertParallel)]


def _find_replicas(layers: list[ExpertParallel]) -> None:
    """Gives layers on 1-D meshes the 2-D mesh whose rows are all ranks' groups."""
    meshes: dict[tuple[tuple[int, ...], ...], DeviceMesh] = {}
    for layer in layers:
        groups: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(groups, tuple(dist.get_process_group_ranks(layer.group)))
        rows = tuple(sorted(set(groups)))
        if len({len(row) for row in rows}) > 1 or sum(map(len, rows)) != len(groups):
            raise ValueError(f"ExpertParallel: the ranks' groups must split the world into equal parts, got {rows}")
        if rows not in meshes:
            meshes[rows] = expert_mesh(layer.mesh.device_type, torch.tensor(rows, device="cpu"))
        layer.mesh = meshes[rows]
        _move_to_mesh(layer, layer.mesh)


def _move_to_mesh(layer: ExpertParallel, mesh: DeviceMesh) -> None:
    """Rewraps the same local tensors. New replicas take the first one's values."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    for name, parameter in list(layer.named_parameters()):
        local = cast(DTensor, parameter).to_local().detach()
        moved = DTensor.from_local(local, mesh, placements, run_check=mesh.ndim > 1)
        setattr(layer, name, nn.Parameter(moved, parameter.requires_grad))
