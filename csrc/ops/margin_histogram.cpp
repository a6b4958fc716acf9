#include "ops/gate.h"

namespace moe {
namespace {

constexpr int64_t kMaxBins = 1 << 16;

Tensor margin_histogram(const Tensor& logits, const Tensor& bias, const Tensor& choices, const OptionalTensor& mask,
                        int64_t bins, const Text& score, double logit_std) {
  const Call call("margin_histogram", "logits", logits);
  call.check("choices", choices, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
  const int64_t k = choices.size(1);
  const CheckedLogits checked(call, logits, k, mask, score, logit_std);
  call.check("bias", bias, {ScalarType::Float}, "[experts]", {checked.experts});
  call.check("choices", choices, {ScalarType::Int}, "[tokens, k]", {checked.tokens, k});
  call.at_most("k, which must leave an expert out,", k, checked.experts - 1);
  check_range(call, "bins", bins, 1, kMaxBins);

  Tensor histogram = call.empty({checked.experts, bins}, ScalarType::Int);
  call.launch(MarginHistogramParams{checked.read(call), call.read<float>(bias), call.read<int32_t>(choices), int(k),
                                    int(bins), pointer<int32_t>(histogram)});
  return histogram;
}

}  // namespace

MOE_OPERATOR(margin_histogram,
             "(Tensor logits, Tensor bias, Tensor choices, Tensor? mask, int bins, str score, float logit_std) "
             "-> Tensor");

}  // namespace moe
