#include "common/tally.h"

#include "ops/plan.h"

namespace moe {
namespace {

constexpr int64_t kMaxParts = 1024;

void tally(const Tensor& totals, const Tensor& choices, const Tensor& experts, const OptionalTensor& mask,
           int64_t num_experts, int64_t sequence, int64_t parts) {
  const Call call("tally", "totals", totals);
  call.check("choices", choices, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
  const Slots slots = slots_of(call, choices, num_experts);
  check_range(call, "sequence", sequence, slots.num_tokens > 0, kMaxRows);
  check_range(call, "parts", parts, 1, kMaxParts);
  call.check("experts", experts, {ScalarType::Int}, "[tokens, k]", {slots.num_tokens, slots.k});
  call.check("mask", mask, {ScalarType::Bool}, "[tokens]", {slots.num_tokens});
  TallyParams params = {{}, {}, nullptr, slots.num_tokens, slots.k, slots.num_experts, int(sequence), int(parts)};
  call.check("totals", totals, {ScalarType::Long}, "[columns]", {params.columns()});
  call.require(totals.is_contiguous(), "totals must be contiguous");

  params.choices = call.read_ids(choices);
  params.experts = call.read_ids(experts);
  params.mask = call.read<bool>(mask);
  params.totals = pointer<int64_t>(totals);
  call.launch(params);
}

}  // namespace

MOE_OPERATOR(tally,
             "(Tensor(a!) totals, Tensor choices, Tensor experts, Tensor? mask, int num_experts, SymInt sequence, "
             "int parts) -> ()");

}  // namespace moe
