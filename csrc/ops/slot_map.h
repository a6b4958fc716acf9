#pragma once

#include "common/permute.h"
#include "ops/call.h"

namespace moe {

// A plan's two index tensors, checked and kept alive.
class CheckedSlotMap {
 public:
  CheckedSlotMap(const Call& call, const Tensor& row_of_slot, const Tensor& slot_of_row)
      : row_of_slot_(call.input("plan.row_of_slot", row_of_slot, ScalarType::Int, "[tokens, k]", {kAny, kAny})),
        slot_of_row_(call.input("plan.slot_of_row", slot_of_row, ScalarType::Int, "[rows]", {kAny})),
        map{pointer<int32_t>(row_of_slot_), pointer<int32_t>(slot_of_row_), row_of_slot.size(0), slot_of_row.size(0),
            int(row_of_slot.size(1))} {
    call.at_most("the plan's number of slots", row_of_slot.numel(), kMaxRows);
    call.at_most("the plan's number of rows", map.num_rows, kMaxRows);
  }

 private:
  Tensor row_of_slot_, slot_of_row_;

 public:
  const SlotMap map;
};

}  // namespace moe
