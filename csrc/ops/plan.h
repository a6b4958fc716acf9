// What make_plan and route share: the checks of a capacity, and the tensors of a plan.
#pragma once

#include <string>

#include "common/plan.h"
#include "ops/call.h"

namespace moe {

using OptionalInt = std::optional<int64_t>;

// The index of `value` among `names`, as an enumerator.
template <typename Enum>
Enum option(const Call& call, const char* argument, const std::string& value,
            std::initializer_list<const char*> names) {
  for (const char* const& name : names) {
    if (value == name) return Enum(&name - names.begin());
  }
  std::string known;
  for (const char* name : names) known += std::string(known.empty() ? "'" : ", '") + name + "'";
  call.require(false, argument, " must be one of ", known, ", got '", value, "'");
  __builtin_unreachable();
}

void check_range(const Call& call, const char* argument, int64_t value, int64_t least, int64_t most);

// How many groups of `group_size` the tokens make: one if it is absent.
int count_groups(const Call& call, const char* argument, int64_t num_tokens, OptionalInt group_size);

// One group, and one expert to a pool. Leaves the ids to the caller.
Slots slots_of(const Call& call, const Tensor& experts, int64_t num_experts);

Priority priority_of(const Call& call, const std::string& name);

// Checks the arguments that every capacity has. Leaves the keys and the outputs to the caller.
DropParams drop_params(const Call& call, Slots slots, int64_t capacity, OptionalInt group_size, Priority priority,
                       int64_t prefix_slack);

// Appends offsets, row_of_slot and slot_of_row to `results`, and under a capacity, which `slots` must already meet,
// place_of_slot and slot_of_place.
void append_plan(const Call& call, Slots slots, OptionalInt capacity, OptionalInt group_size,
                 std::vector<Tensor>& results);

}  // namespace moe
