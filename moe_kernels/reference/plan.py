"""Reference for `moe_kernels.ops.plan`."""

import math
from collections import Counter

import torch
from torch import Tensor


def drop(
    experts: Tensor,
    capacity: int,
    group_size: int | None,
    priority: str,
    keys: Tensor | None,
    prefix_slack: int,
    pool_size: int = 1,
    exempt: Tensor | None = None,
    runners_up: Tensor | None = None,
) -> Tensor:
    """`experts` [T, k] with -1 where a slot does not fit, or one of the token's `runners_up` [T, rounds] that does."""
    tokens, k = experts.shape
    size = group_size or max(tokens, 1)
    offered, kept = experts.tolist(), experts.tolist()
    key = [] if keys is None else keys.nan_to_num(-math.inf, math.inf, -math.inf).tolist()
    is_exempt = [False] * tokens if exempt is None else exempt.tolist()
    order = {
        "choice": lambda t, j: (j, t),
        "token": lambda t, j: (t, j),
        "prefix": lambda t, j: (t, j),
        "weight": lambda t, j: (-key[t][j], t, j),
        "random": lambda t, j: (-key[t][j], t, j),
        "confidence": lambda t, j: (j, -key[t][0], t),
    }[priority]

    filled: Counter[tuple[int, int]] = Counter()

    def enters(t: int, expert: int, limit: int) -> bool:
        run = (t // size, expert // pool_size)
        fits = filled[run] < limit or is_exempt[t]
        filled[run] += fits
        return fits

    slots = [(t, j) for t in range(tokens) for j in range(k) if offered[t][j] >= 0]
    for t, j in sorted(slots, key=lambda slot: (not is_exempt[slot[0]], order(*slot))):
        prefix_limit = min(capacity, -(-capacity * (t % size + 1) // size) + prefix_slack)
        if not enters(t, offered[t][j], prefix_limit if priority == "prefix" else capacity):
            kept[t][j] = -1

    for requests in [] if runners_up is None else runners_up.T.tolist():
        for t, expert in enumerate(requests):
            vacancies = [j for j in range(k) if offered[t][j] >= 0 > kept[t][j]]
            if vacancies and enters(t, expert, capacity):
                kept[t][vacancies[0]] = expert
    return experts.new_tensor(kept).view(tokens, k)


def sort_slots(experts: Tensor, num_experts: int, capacity: int | None, group_size: int | None) -> list[Tensor]:
    """The plan's tensors for `experts` [T, k], which are valid or -1, and within the capacity."""
    tokens, k = experts.shape
    ids = experts.flatten().long()
    slots = (ids >= 0).nonzero().flatten()
    slots = slots[ids[slots].argsort(stable=True)]
    rows = torch.arange(len(slots), device=ids.device)
    offsets = torch.searchsorted(ids[slots], torch.arange(num_experts + 1, device=ids.device))

    def both_ways(targets: Tensor, count: int) -> list[Tensor]:
        target_of_slot = ids.new_full((tokens * k,), -1).index_put((slots,), targets)
        return [target_of_slot.view(tokens, k).int(), ids.new_full((count,), -1).index_put((targets,), slots).int()]

    if capacity is None:
        return [offsets.int(), *both_ways(rows, tokens * k)]
    groups = tokens // group_size if group_size else 1
    runs = ids[slots] * groups + slots // ((group_size or tokens) * k)
    places = runs * capacity + rows - torch.searchsorted(runs, runs)
    num_places = num_experts * groups * capacity
    place_of_slot, slot_of_place = both_ways(places, num_places)
    slot_of_place = slot_of_place.view(num_experts, groups * capacity)
    return [offsets.int(), *both_ways(rows, min(tokens * k, num_places)), place_of_slot, slot_of_place]


def make_plan(
    experts: Tensor,
    num_experts: int,
    capacity: int | None = None,
    capacity_group_size: int | None = None,
    priority: str = "choice",
    weights: Tensor | None = None,
    prefix_slack: int = 4,
) -> list[Tensor]:
    experts = experts.where((experts >= 0) & (experts < num_experts), -1)
    if capacity is not None:
        experts = drop(experts, capacity, capacity_group_size, priority, weights, prefix_slack)
    return sort_slots(experts, num_experts, capacity, capacity_group_size)
