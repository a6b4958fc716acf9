"""Meshes and process groups."""

from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_host_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def device_type_for(device: torch.device, group: dist.ProcessGroup | None = None) -> str:
    """Where parameters now on `device` will live: there if the group's backend serves it, else where it does."""
    backends = _backends(group)
    if device.type in backends:
        return device.type
    return next((kind for kind, backend in backends.items() if backend != "gloo"), next(iter(backends)))


def expert_mesh(device_type: str, ranks: torch.Tensor) -> DeviceMesh:
    """The mesh whose rows of `ranks` each hold all experts. Every rank of the world must make the same call."""
    return DeviceMesh(device_type, ranks, mesh_dim_names=("replica", "expert"))


def host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks, on a backend that carries CPU tensors. Only they take part in making it."""
    if group not in _host_groups:
        if "cpu" in _backends(group):
            return group
        ranks = dist.get_process_group_ranks(group)
        _host_groups[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    return _host_groups[group]


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
