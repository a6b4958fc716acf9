#include "common/tally.h"

#include "ops/plan.h"

namespace moe {
namespace {

constexpr int64_t kMaxParts = 1024;

void tally(const Tensor& totals, const Tensor& choices_in, const Tensor& experts_in, const OptionalTensor& mask_in,
           int64_t num_experts, int64_t sequence, int64_t parts) {
  const Call call("tally", "totals", totals);
  call.check("choices", choices_in, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
  const Slots slots = slots_of(call, choices_in, num_experts);
  check_range(call, "sequence", sequence, slots.num_tokens > 0, kMaxRows);
  check_range(call, "parts", parts, 1, kMaxParts);
  const Tensor choices = dense(choices_in);
  const Tensor experts = call.input("experts", experts_in, ScalarType::Int, "[tokens, k]", {slots.num_tokens, slots.k});
  const OptionalTensor mask = call.input("mask", mask_in, ScalarType::Bool, "[tokens]", {slots.num_tokens});

  const TallyParams params = {any_ids(choices), any_ids(experts), pointer<bool>(mask),
                              slots.num_tokens, slots.k,          slots.num_experts,
                              int(sequence),    int(parts),       pointer<int64_t>(totals)};
  call.check("totals", totals, {ScalarType::Long}, "[columns]", {params.columns()});
  call.require(totals.is_contiguous(), "totals must be contiguous");
  call.launch(params);
}

}  // namespace

MOE_OPERATOR(tally,
             "(Tensor(a!) totals, Tensor choices, Tensor experts, Tensor? mask, int num_experts, SymInt sequence, "
             "int parts) -> ()");

}  // namespace moe
