#include "ops/gate.h"

namespace moe {
namespace {

constexpr int64_t kMaxBins = 1 << 16;

Tensor margin_histogram(const Tensor& logits_in, const Tensor& bias_in, const Tensor& choices_in,
                        const OptionalTensor& mask, int64_t bins, std::string score, double logit_std) {
  const Call call("margin_histogram", "logits", logits_in);
  call.check("choices", choices_in, {ScalarType::Int}, "[tokens, k]", {kAny, kAny});
  const int64_t k = choices_in.size(1);
  const CheckedLogits checked(call, logits_in, k, mask, score, logit_std);
  const Logits& logits = checked.logits;
  const Tensor bias = call.input("bias", bias_in, ScalarType::Float, "[experts]", {logits.num_experts});
  const Tensor choices = call.input("choices", choices_in, ScalarType::Int, "[tokens, k]", {logits.num_tokens, k});
  call.at_most("k, which must leave an expert out,", k, logits.num_experts - 1);
  check_range(call, "bins", bins, 1, kMaxBins);

  Tensor histogram = call.empty({logits.num_experts, bins}, ScalarType::Int);
  call.launch(MarginHistogramParams{logits, pointer<float>(bias), pointer<int32_t>(choices), int(k), int(bins),
                                    pointer<int32_t>(histogram)});
  return histogram;
}

}  // namespace

MOE_OPERATOR(margin_histogram,
             "(Tensor logits, Tensor bias, Tensor choices, Tensor? mask, int bins, str score, float logit_std) "
             "-> Tensor");

}  // namespace moe
