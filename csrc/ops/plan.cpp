#include "ops/plan.h"

#include <algorithm>

namespace moe {

void check_range(const Call& call, const char* argument, int64_t value, int64_t least, int64_t most) {
  call.require(value >= least, argument, " must be at least ", least, ", got ", value);
  call.at_most(argument, value, most);
}

int count_groups(const Call& call, const char* argument, int64_t num_tokens, OptionalInt group_size) {
  if (!group_size) return 1;
  call.require(*group_size > 0 && num_tokens % *group_size == 0, argument,
               " must be a positive divisor of the number of tokens, ", num_tokens, ", got ", *group_size);
  return num_tokens / *group_size;
}

Slots slots_of(const Call& call, const Tensor& experts, int64_t num_experts) {
  const int64_t tokens = experts.size(0), k = experts.size(1);
  check_range(call, "num_experts", num_experts, 1, kMaxExperts);
  call.at_most("the number of slots, tokens * k,", std::max({tokens, k, tokens * k}), kMaxRows);
  return {{}, int(tokens), int(k), int(num_experts), 1, 1};
}

Priority priority_of(const Call& call, const std::string& name) {
  return option<Priority>(call, "priority", name, {"choice", "token", "prefix", "weight", "random", "confidence"});
}

DropParams drop_params(const Call& call, Slots slots, int64_t capacity, OptionalInt group_size, Priority priority,
                       int64_t prefix_slack) {
  slots.num_groups = std::max(1, count_groups(call, "capacity_group_size", slots.num_tokens, group_size));
  check_range(call, "capacity", capacity, 0, kMaxRows);
  check_range(call, "prefix_slack", prefix_slack, 0, kMaxRows);
  call.at_most("the number of places, experts * groups * capacity,",
               std::min(int64_t{slots.num_experts} * slots.num_groups, kMaxRows + 1) * std::max<int64_t>(capacity, 1),
               kMaxRows);
  return {.slots = slots, .capacity = int(capacity), .prefix_slack = int(prefix_slack), .priority = priority};
}

void append_plan(const Call& call, Slots slots, OptionalInt capacity, OptionalInt group_size,
                 std::vector<Tensor>& results) {
  const auto output = [&](Shape shape) {
    return pointer<int32_t>(results.emplace_back(call.empty(shape, ScalarType::Int)));
  };
  const int groups = capacity ? count_groups(call, "capacity_group_size", slots.num_tokens, group_size) : 1;
  const int64_t places = groups * capacity.value_or(0);
  slots.num_groups = std::max(groups, 1);

  PlanParams params = {.slots = slots, .num_rows = slots.size(), .capacity = int(places / slots.num_groups)};
  if (capacity) params.num_rows = std::min<int64_t>(slots.size(), slots.num_experts * places);
  params.offsets = output({slots.num_experts + 1});
  params.row_of_slot = output({slots.num_tokens, slots.k});
  params.slot_of_row = output({params.num_rows});
  if (capacity) {
    params.place_of_slot = output({slots.num_tokens, slots.k});
    params.slot_of_place = output({slots.num_experts, places});
  }
  call.launch(params);
}

namespace {

std::vector<Tensor> make_plan(const Tensor& experts, int64_t num_experts, OptionalInt capacity, OptionalInt group_size,
                              const Text& priority_name, const OptionalTensor& weights, int64_t prefix_slack) {
  const Call call("make_plan", "experts", experts);
  call.check("experts", experts, {ScalarType::Int, ScalarType::Long}, "[tokens, k]", {kAny, kAny});
  const Priority priority = priority_of(call, priority_name);
  Slots slots = slots_of(call, experts, num_experts);

  OptionalTensor kept;
  if (capacity) {
    call.check("weights", weights, {ScalarType::Float}, "[tokens, k]", {slots.num_tokens, slots.k});
    DropParams drop = drop_params(call, slots, *capacity, group_size, priority, prefix_slack);
    call.require(weights || !drop.keyed(), "priority '", priority_name, "' needs weights");
    kept = call.empty({slots.num_tokens, slots.k}, ScalarType::Int);
    drop.slots.ids = call.read_ids(experts);
    drop.keys = call.read<float>(weights);
    drop.experts = pointer<int32_t>(kept);
    call.launch(drop);
  }
  slots.ids = call.read_ids(kept ? *kept : experts);
  std::vector<Tensor> results;
  append_plan(call, slots, capacity, group_size, results);
  return results;
}

}  // namespace

MOE_OPERATOR(make_plan,
             "(Tensor experts, SymInt num_experts, SymInt? capacity, SymInt? capacity_group_size, str priority, "
             "Tensor? weights, int prefix_slack) -> Tensor[]");

}  // namespace moe
