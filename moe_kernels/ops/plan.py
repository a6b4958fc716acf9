"""The plan: where each slot's row lies in expert order."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
