"""The limits of csrc/common, for Python that would allocate something large before a kernel could check them."""

from collections.abc import Sequence

import torch

MAX_EXPERTS, MAX_ROWS, MAX_WIDTH, MAX_EXPERT_GROUPS = 4096, 2**30 - 1, 2**20, 1024


def at_most(caller: str, what: str, value: int, limit: int) -> None:
    """Raises as a kernel does. A symbolic size is left to the kernel, as comparing it would constrain an export."""
    if isinstance(value, int) and isinstance(limit, int) and value > limit:
        raise RuntimeError(f"{caller}: {what} must be at most {limit}, got {value}")


def check_slots(caller: str, tokens: int, k: int, experts: int, capacity: int | None, group_size: int | None) -> None:
    at_most(caller, "the number of experts", experts, MAX_EXPERTS)
    at_most(caller, "the number of slots, tokens * k,", tokens * k, MAX_ROWS)
    if capacity is not None:
        groups = 1 if group_size is None else tokens // torch.sym_max(group_size, 1)
        at_most(caller, "the number of places, experts * groups * capacity,", experts * groups * capacity, MAX_ROWS)


def check_rows(caller: str, rows: int, width: int) -> None:
    at_most(caller, "the number of rows", rows, MAX_ROWS)
    at_most(caller, "the width", width, MAX_WIDTH)


def check_stack(caller: str, shape: Sequence[int]) -> None:
    """Of the experts' matrices."""
    at_most(caller, "the number of experts", shape[0], MAX_EXPERTS)
    for side in shape[1:]:
        at_most(caller, "a side of a matrix", side, MAX_WIDTH)
        at_most(caller, "experts * a side of a matrix", shape[0] * side, MAX_ROWS)
