"""Moving experts' parameters and optimiser state from one placement to another."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_kernels.parallel.placement import Placement

if TYPE_CHECKING:
    from moe_kernels.parallel.expert_parallel import ExpertParallel

_followed: "WeakKeyDictionary[Optimizer, WeakSet[ExpertParallel]]" = WeakKeyDictionary()


@torch.no_grad()
def migrate(tensor: DTensor, source: Placement, target: Placement, group: dist.ProcessGroup) -> DTensor:
    """A copy of `tensor` [seats, ...], laid out for `target`. An expert that a rank already holds does not travel."""
    me, size, share = group.rank(), group.size(), source.seats_per_rank
    holders = source.seats_by_expert()
    outgoing: list[list[int]] = [[] for _ in range(size)]  # my seats, by the rank that needs them
    incoming: list[list[int]] = [[] for _ in range(size)]  # my new seats, by the rank that fills them
    for rank, experts in enumerate(target.experts):
        for new_seat, expert in enumerate(experts):
            seats = holders[expert]
            holder, seat = divmod(next((s for s in seats if s // share == rank), seats[rank % len(seats)]), share)
            if holder == me:
                outgoing[rank].append(seat)
            if rank == me:
                incoming[holder].append(new_seat)

    local = tensor.to_local()
    arrived = local.new_empty(target.seats_per_rank, *local.shape[1:])
    if not local.is_meta:
        leaving = local[[seat for seats in outgoing for seat in seats]]
        dist.all_to_all_single(arrived, leaving, list(map(len, incoming)), list(map(len, outgoing)), group)
    order = torch.tensor([seat for seats in incoming for seat in seats], device=local.device).argsort()
    whole = torch.empty(size * target.seats_per_rank, *tensor.shape[1:], device="meta")
    return DTensor.from_local(
        arrived[order], tensor.device_mesh, tensor.placements, shape=whole.shape, stride=whole.stride()
    )


def expert_states(state: dict[str, Any]) -> Iterator[tuple[str, DTensor]]:
    """The entries of one parameter's optimiser state that have a part for each seat."""
    return ((name, value) for name, value in state.items() if isinstance(value, DTensor) and value.dim() > 0)


def follow(optimizer: Optimizer, layer: "ExpertParallel") -> None:
    """Keeps the optimiser's `state_dict` in the experts' own order, as the layer's is, whatever the placement."""
    followed = _followed.setdefault(optimizer, WeakSet())
    if layer in followed:
        return
    followed.add(layer)
    weak_layer = ref(layer)

    def converted(optimizer: Optimizer, state_dict: dict[str, Any], saving: bool) -> dict[str, Any]:
        layer = weak_layer()
        if layer is None:
            return state_dict
        convert, mine = layer.to_expert_order if saving else layer.to_seat_order, set(layer.parameters())
        states = dict(state_dict["state"])  # the entries are the optimiser's own: replace them, never change them
        for live, stored in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(live["params"], stored["params"], strict=True):
                if parameter in mine and key in states:
                    states[key] = states[key] | {name: convert(value) for name, value in expert_states(states[key])}
        return state_dict | {"state": states}

    optimizer.register_state_dict_post_hook(lambda optimizer, state: converted(optimizer, state, saving=True))
    optimizer.register_load_state_dict_pre_hook(lambda optimizer, state: converted(optimizer, state, saving=False))
