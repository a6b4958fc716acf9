"""Which rank holds which experts, and how to choose that from their load."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import index

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Placement:
    """`experts[r]` are the experts on rank r. A *seat* is an index into all those lists, end to end.

    Every rank has as many seats, and every expert at least one. An expert with several is replicated, and its seats
    take its tokens in turn.
    """

    experts: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "experts", tuple(tuple(map(index, held)) for held in self.experts))
        lengths = [len(held) for held in self.experts]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise ValueError(f"Placement: experts must give each rank as many, and at least one, got {lengths}")
        if (ids := sorted(set(self.seats))) != list(range(len(ids))):
            raise ValueError(f"Placement: experts must hold every id from 0 to the largest, got {ids}")

    @classmethod
    def in_order(cls, num_experts: int, num_ranks: int) -> "Placement":
        """Rank r holds the r-th equal run of experts."""
        share = _seats_per_rank(num_experts, 0, num_ranks)
        return cls([range(rank * share, (rank + 1) * share) for rank in range(num_ranks)])

    @classmethod
    def balanced(cls, load: Tensor | Sequence[float], num_ranks: int, *, replicas: int = 0) -> "Placement":
        """Packs experts so that the busiest rank has little more than the mean of `load` [E].

        `replicas` further seats go to the experts with the most load a seat. The same load gives the same placement.
        """
        loads = _checked_load(load)
        share = _seats_per_rank(len(loads), replicas, num_ranks)
        if share > len(loads):
            most = len(loads) * (num_ranks - 1)
            raise ValueError(f"Placement: replicas must be at most {most}, every expert on every rank, got {replicas}")
        copies = np.ones(len(loads), dtype=np.int64)
        for _ in range(replicas):
            copies[np.where(copies < num_ranks, loads / copies, -1).argmax()] += 1
        held = _deal(loads / copies, copies, num_ranks)
        while _relieve_busiest(held, loads / copies):
            pass
        return cls(np.sort(held).tolist())

    @property
    def seats(self) -> list[int]:
        """The expert in each seat."""
        return [expert for held in self.experts for expert in held]

    @property
    def num_experts(self) -> int:
        return max(self.seats) + 1

    @property
    def num_ranks(self) -> int:
        return len(self.experts)

    @property
    def seats_per_rank(self) -> int:
        return len(self.experts[0])

    def seats_by_expert(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in range(self.num_experts)]
        for seat, expert in enumerate(self.seats):
            found[expert].append(seat)
        return found

    def rank_load(self, load: Tensor | Sequence[float]) -> list[float]:
        """Each rank's part of `load` [E]."""
        loads, copies = _checked_load(load), Counter(self.seats)
        if len(loads) != len(copies):
            raise ValueError(f"Placement: load must have shape [{len(copies)}], got [{len(loads)}]")
        return [float(sum(loads[expert] / copies[expert] for expert in held)) for held in self.experts]


def _checked_load(load: Tensor | Sequence[float]) -> np.ndarray:
    loads = torch.as_tensor(load, device="cpu").detach().double().numpy()
    if loads.ndim != 1 or not loads.size:
        raise ValueError(f"Placement: load must have shape [experts], got {list(loads.shape)}")
    if (wrong := loads[~np.isfinite(loads) | (loads < 0)]).size:
        raise ValueError(f"Placement: load must be finite and not negative, got {wrong[0]}")
    return loads


def _seats_per_rank(num_experts: int, replicas: int, num_ranks: int) -> int:
    if num_ranks < 1:
        raise ValueError(f"Placement: num_ranks must be positive, got {num_ranks}")
    if replicas < 0:
        raise ValueError(f"Placement: replicas must not be negative, got {replicas}")
    if (num_experts + replicas) % num_ranks:
        raise ValueError(
            f"Placement: experts plus replicas must be a multiple of num_ranks, {num_ranks}, "
            f"got {num_experts} + {replicas}"
        )
    return (num_experts + replicas) // num_ranks


def _deal(seat_load: np.ndarray, copies: np.ndarray, num_ranks: int) -> np.ndarray:
    """Heaviest first, in rounds: each seat goes to the lightest rank that has had none this round and lacks its expert.

    An expert's seats are dealt together and span at most two rounds, so there is always such a rank.
    """
    order = np.argsort(-seat_load, kind="stable")
    rounds = order.repeat(copies[order]).reshape(-1, num_ranks)
    held, totals = np.full(rounds.T.shape, -1), np.zeros(num_ranks)
    for turn, experts in enumerate(rounds):
        for expert in experts:
            is_open = (held[:, turn] < 0) & (held[:, turn - 1] != expert)
            rank = np.where(is_open, totals, np.inf).argmin()
            held[rank, turn] = expert
            totals[rank] += seat_load[expert]
    return held


def _relieve_busiest(held: np.ndarray, seat_load: np.ndarray) -> bool:
    """Makes the swap with the busiest rank that leaves the lowest peak on the two, if any lowers it."""
    loads = seat_load[held]
    totals = loads.sum(1)
    busiest = totals.argmax()
    moved = loads[busiest, :, None, None] - loads  # [its seat, other rank, other seat]
    peaks = np.maximum(totals[busiest] - moved, totals[:, None] + moved)
    shared = held[busiest, :, None, None] == held
    peaks[shared.any(2, keepdims=True) | shared.any(0, keepdims=True)] = np.inf  # no expert twice on a rank
    mine, rank, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks[mine, rank, theirs] >= totals[busiest] * (1 - 1e-6):
        return False
    held[busiest, mine], held[rank, theirs] = held[rank, theirs], held[busiest, mine]
    return True
