#pragma once

#include <algorithm>

#include "common/permute.h"
#include "ops/call.h"

namespace moe {

// A plan's two index tensors, checked. With `places`, they are those of a capacity buffer, whose rows have two axes.
struct CheckedSlotMap {
  CheckedSlotMap(const Call& call, const Tensor& row_of_slot, const Tensor& slot_of_row, bool places = false)
      : row_of_slot(row_of_slot), slot_of_row(slot_of_row) {
    if (places) {
      call.check("plan.place_of_slot", row_of_slot, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
      call.check("plan.slot_of_place", slot_of_row, {ScalarType::Int}, "[experts, places]", {kAny, kAny});
    } else {
      call.check("plan.row_of_slot", row_of_slot, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
      call.check("plan.slot_of_row", slot_of_row, {ScalarType::Int}, "[rows]", {kAny});
    }
    tokens = row_of_slot.size(0), k = row_of_slot.size(1), rows = slot_of_row.numel();
    call.at_most("the plan's number of slots", std::max({tokens, k, tokens * k}), kMaxRows);
    call.at_most(places ? "the plan's number of places" : "the plan's number of rows", rows, kMaxRows);
  }

  SlotMap read(const Call& call) const {
    return {call.read<int32_t>(row_of_slot), call.read<int32_t>(slot_of_row), tokens, rows, int(k)};
  }

  const Tensor &row_of_slot, &slot_of_row;
  int64_t tokens, k, rows;
};

}  // namespace moe
