// The checks that every operator on logits shares.
#pragma once

#include "common/gate.h"
#include "ops/plan.h"

namespace moe {

// Logits and their mask, checked and kept alive. The limits come first, so that nothing large is copied in vain.
class CheckedLogits {
 public:
  Logits logits;

  CheckedLogits(const Call& call, const Tensor& values, int64_t k, const OptionalTensor& mask, const std::string& score,
                double logit_std) {
    call.check("logits", values, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half}, "[tokens, experts]",
               {kAny, kAny});
    const int64_t tokens = values.size(0), experts = values.size(1);
    check_range(call, "the number of experts in logits", experts, 1, kMaxExperts);
    call.require(k >= 1 && k <= experts, "k must be from 1 to the number of experts, ", experts, ", got ", k);
    call.at_most("the number of slots, tokens * k,", tokens > kMaxRows ? tokens : tokens * k, kMaxRows);
    call.require(logit_std >= 0, "logit_std must not be negative, got ", logit_std);
    const Score function = option<Score>(call, "score", score, {"softmax", "sigmoid", "sqrt_softplus"});
    mask_ = call.input("mask", mask, ScalarType::Bool, "[tokens]", {tokens});
    values_ = dense(values);
    logits = {any_floats(values_), int(tokens), int(experts), pointer<bool>(mask_), function, float(logit_std)};
  }

 private:
  OptionalTensor values_, mask_;
};

}  // namespace moe
