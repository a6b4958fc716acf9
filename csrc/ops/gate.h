// The checks that every operator on logits shares.
#pragma once

#include "common/gate.h"
#include "ops/plan.h"

namespace moe {

// Logits and their mask, checked.
class CheckedLogits {
 public:
  int tokens, experts;

  CheckedLogits(const Call& call, const Tensor& values, int64_t k, const OptionalTensor& mask, const std::string& score,
                double logit_std)
      : values_(values), mask_(mask), logit_std_(logit_std) {
    call.check_floats("logits", values, "[tokens, experts]", {kAny, kAny});
    check_range(call, "the number of experts in logits", values.size(1), 1, kMaxExperts);
    experts = values.size(1);
    call.require(k >= 1 && k <= experts, "k must be from 1 to the number of experts, ", experts, ", got ", k);
    call.at_most("the number of slots, tokens * k,", values.size(0) * k, kMaxRows);
    tokens = values.size(0);
    call.require(logit_std >= 0, "logit_std must not be negative, got ", logit_std);
    score_ = option<Score>(call, "score", score, {"softmax", "sigmoid", "sqrt_softplus"});
    call.check("mask", mask, {ScalarType::Bool}, "[tokens]", {tokens});
  }

  Logits read(const Call& call) const {
    return {call.read_floats(values_), tokens, experts, call.read<bool>(mask_), score_, logit_std_};
  }

 private:
  const Tensor& values_;
  const OptionalTensor& mask_;
  float logit_std_;
  Score score_;
};

}  // namespace moe
