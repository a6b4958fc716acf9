"""The plan: where each slot's row lies in expert order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_kernels.ops.library import fake, kernel, operator
from moe_kernels.ops.limits import check_slots
from moe_kernels.reference import plan as reference

_make_plan = kernel("make_plan")


@dataclass(frozen=True)
class Plan:
    """A stable sort of slots by expert. Slot `t * k + j` is choice `j` of token `t`. All tensors are int32.

    Attributes:
        offsets: [E + 1]. Expert `e` owns rows `offsets[e]:offsets[e + 1]`, in token order.
        row_of_slot: [T, k]. -1 where the slot was skipped or dropped.
        slot_of_row: [num_rows]. -1 from `offsets[E]` on.
        place_of_slot: [T, k], under a capacity. The slot's index in the flattened capacity buffer, or -1.
        slot_of_place: [E, G * capacity], under a capacity. -1 where the place is unused.
    """

    offsets: Tensor
    row_of_slot: Tensor
    slot_of_row: Tensor
    place_of_slot: Tensor | None = None
    slot_of_place: Tensor | None = None

    @property
    def num_experts(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def num_rows(self) -> int:
        return self.slot_of_row.shape[0]


torch.export.register_dataclass(Plan, serialized_type_name="moe_kernels.Plan")


def make_plan(
    experts: Tensor,
    num_experts: int,
    *,
    capacity: int | None = None,
    capacity_group_size: int | None = None,
    priority: str = "choice",
    weights: Tensor | None = None,
    prefix_slack: int = 4,
) -> Plan:
    """Sorts the slots of `experts` [T, k], int32 or int64, by expert. An id outside [0, num_experts) is skipped.

    The keywords drop slots as those of `route` do. `weights` [T, k] holds the keys of the priorities that need some:
    "weight" and "random" keep the largest, and "confidence" ranks tokens by the first column.
    """
    return Plan(*plan_op(experts, num_experts, capacity, capacity_group_size, priority, weights, prefix_slack))


@operator("make_plan", reference.make_plan)
def plan_op(
    experts: Tensor,
    num_experts: int,
    capacity: int | None = None,
    capacity_group_size: int | None = None,
    priority: str = "choice",
    weights: Tensor | None = None,
    prefix_slack: int = 4,
) -> list[Tensor]:
    """The fields of a `Plan`, in order: three, or five under a capacity."""
    if weights is not None and weights.dtype != torch.float32 and experts.dim() == 2:
        check_slots("make_plan", experts.shape[0], experts.shape[1], num_experts, capacity, capacity_group_size)
    keys = None if weights is None else weights.detach().float()
    return _make_plan(experts, num_experts, capacity, capacity_group_size, priority, keys, prefix_slack)


@fake("make_plan")
def empty_plan(
    experts: Tensor, num_experts: int, capacity: int | None, group_size: int | None, *_: object
) -> list[Tensor]:
    tokens, k = experts.shape
    shapes: list[tuple[int, ...]] = [(num_experts + 1,), (tokens, k), (tokens * k,)]
    if capacity is not None:
        places = capacity if group_size is None else tokens // group_size * capacity
        shapes[2:] = [(torch.sym_min(tokens * k, num_experts * places),), (tokens, k), (num_experts, places)]
    return [experts.new_empty(shape, dtype=torch.int32) for shape in shapes]
