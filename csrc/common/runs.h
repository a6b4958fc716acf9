#pragma once

#include "common/plan.h"

namespace moe {

// The slots that compete with one another, in token order: run pool * num_groups + group.
struct Runs {
  const int32_t* offsets;  // [count + 1]
  const int32_t* slots;
  int64_t count;
};

// Lists the runs in scratch. Leaves -1 in params.experts for the slots that are in none.
template <typename Target>
Runs list_runs(const DropParams& params, Target target) {
  const Slots& slots = params.slots;
  const int64_t count = int64_t{slots.num_pools()} * slots.num_groups;
  int32_t* const memory = target.scratch.template array<int32_t>(slots.size() + count + slots.num_pools() + 2);
  const PlanParams plan = {.slots = slots,
                           .num_rows = slots.size(),
                           .offsets = memory + slots.size() + count + 1,
                           .row_of_slot = params.experts,
                           .slot_of_row = memory,
                           .group_offsets = memory + slots.size()};
  run(plan, target);
  return {plan.group_offsets, plan.slot_of_row, count};
}

}  // namespace moe
