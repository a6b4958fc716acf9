"""Reference for `moe_kernels.ops.permute`."""

import torch.nn.functional as F
from torch import Tensor


def _rows_or_zero(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[index]`, where index -1 gives a row of zeros."""
    return F.pad(matrix, (0, 0, 0, 1))[index.long()]


def permute(x: Tensor, row_of_slot: Tensor, slot_of_row: Tensor) -> Tensor:
    return _rows_or_zero(x, slot_of_row // row_of_slot.shape[1])


def unpermute(rows: Tensor, row_of_slot: Tensor, slot_of_row: Tensor, weights: Tensor | None = None) -> Tensor:
    terms = _rows_or_zero(rows, row_of_slot)
    if weights is not None:
        terms = terms * weights.where(row_of_slot >= 0, 0).unsqueeze(-1)
    return terms.sum(1).to(rows.dtype)


def capacity_scatter(x: Tensor, place_of_slot: Tensor, slot_of_place: Tensor) -> Tensor:
    return permute(x, place_of_slot, slot_of_place)


def capacity_gather(buf: Tensor, place_of_slot: Tensor, slot_of_place: Tensor, weights: Tensor | None = None) -> Tensor:
    return unpermute(buf.flatten(0, 1), place_of_slot, slot_of_place.flatten(), weights)
