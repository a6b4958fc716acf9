"""Sending tokens to the ranks that hold their experts, and bringing the results back.

A token travels once to each such rank, with all its seats and weights. That rank skips the seats of others, sums its
own experts' weighted outputs, and returns one row.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.ops.permute import permute, unpermute
from moe_kernels.ops.plan import Plan, make_plan
from moe_kernels.parallel.exchange import start_exchange
from moe_kernels.parallel.groups import host_group


class Dispatch:
    """One batch's round trip: `send`, `receive`, `combine`.

    Args:
        seats: [T, k]. Seat `s` is on rank `s // seats_per_rank`; one that is on no rank is skipped.
        places: the most slots that this batch gives one expert, if a capacity limits them.
        max_tokens: the most tokens on any rank, if that is known.
    """

    def __init__(
        self, seats: Tensor, seats_per_rank: int, group: dist.ProcessGroup, places: int | None, max_tokens: int | None
    ) -> None:
        self.seats, self.seats_per_rank, self.group = seats, seats_per_rank, group
        (tokens, k), size = seats.shape, group.size()
        ranks = seats // seats_per_rank
        visits = _without_repeats(ranks)

        # Each rank learns the rows, and at most how many slots in them, that each other rank will send it.
        if max_tokens is not None:
            self.plan, self.sent = _padded_plan(visits, size, max_tokens), [max_tokens] * size
            self.received, self.num_slots = self.sent, size * max_tokens * k
            return
        if places is not None:
            slots = min(tokens * k, seats_per_rank * places)
            rows = min(tokens, slots)
            self.plan = _padded_plan(visits, size, rows)
            self.sent, self.received, self.num_slots = _swap(
                torch.tensor([[rows, slots]] * size, dtype=torch.int32, device="cpu"), host_group(group)
            )
        else:
            plan = make_plan(visits, size)
            counts = torch.stack((plan.offsets, make_plan(ranks, size).offsets), 1).diff(dim=0)
            self.sent, self.received, self.num_slots = _swap(counts, group)
            self.plan = _first_rows(plan, sum(self.sent))

    def send(self, x: Tensor, weights: Tensor) -> None:
        """Starts the exchange, and returns at once."""
        labels = torch.cat((weights.float(), self.seats + 1), 1)  # from 1, so that a row of padding names no seat
        outgoing = (permute(x, self.plan), permute(labels, self.plan))
        self._wait = start_exchange(outgoing, self.sent, self.received, self.group)

    def receive(self) -> tuple[Tensor, Tensor, Tensor, Plan]:
        """What came, as the arguments of this rank's `Experts`."""
        x, labels = self._wait()
        weights, seats = labels.tensor_split(2, 1)
        experts = seats.long() - (self.group.rank() * self.seats_per_rank + 1)
        # Most of the slots are for other ranks: left in the plan, they would each take a row of every activation.
        plan = _first_rows(make_plan(experts, self.seats_per_rank), self.num_slots)
        return x, experts, weights.contiguous(), plan

    def combine(self, y: Tensor) -> Tensor:
        """Returns each row of `y` to its token's rank, and sums there."""
        (rows,) = start_exchange((y,), self.received, self.sent, self.group)()
        return unpermute(rows, self.plan)


def _without_repeats(ranks: Tensor) -> Tensor:
    """Each row's distinct values, and -1 in place of the others."""
    if ranks.shape[1] > 1:
        ranks = ranks.sort(1).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
    return ranks


def _padded_plan(visits: Tensor, size: int, rows: int) -> Plan:
    """A plan for `permute` and `unpermute` whose rows are the places of a capacity buffer, `rows` for each rank."""
    plan = make_plan(visits, size, capacity=rows, priority="token")
    assert plan.place_of_slot is not None and plan.slot_of_place is not None
    return Plan(plan.offsets, plan.place_of_slot, plan.slot_of_place.flatten())


def _first_rows(plan: Plan, count: int) -> Plan:
    return replace(plan, slot_of_row=plan.slot_of_row[:count])


def _swap(counts: Tensor, group: dist.ProcessGroup) -> tuple[list[int], list[int], int]:
    """From the rows and slots for each rank [size, 2]: the rows to each, the rows from each, and the slots from all."""
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=group)
    sent, _, received, slots = torch.cat((counts, incoming), 1).T.tolist()
    return sent, received, sum(slots)
