// The router's projection on the CPU, where torch has no product of 16-bit operands with an fp32 result.
#include "common/grouped_gemm.h"
#include "ops/call.h"

namespace moe {
namespace {

Tensor project(const Tensor& x, const Tensor& weight, bool batch_invariant) {
  const Call call("router", "x", x);
  call.require(call.on_cpu(), "x must be on the CPU");
  call.check_floats("x", x, "[tokens, hidden_size]", {kAny, kAny});
  call.check("weight", weight, {x.scalar_type()}, "[experts, hidden_size]", {kAny, x.size(1)});
  call.at_most("the number of tokens", x.size(0), kMaxRows);
  call.at_most("the number of experts", weight.size(0), kMaxExperts);
  call.at_most("hidden_size", x.size(1), kMaxWidth);
  const int tokens = x.size(0), experts = weight.size(0), width = x.size(1);

  Tensor logits = call.empty({tokens, experts}, ScalarType::Float);
  const int32_t offsets[] = {0, tokens};
  call.launch(
      GroupedGemmParams{.dtype = dtype_of(x),
                        .groups = {offsets, 1, tokens},
                        .rows = call.read(x),
                        .weights = {.data = call.read(weight), .outputs = experts, .inputs = width, .stride = width},
                        .out = pointer(logits),
                        .options = {.batch_invariant = batch_invariant},
                        .float_out = true});
  return logits;
}

}  // namespace

MOE_OPERATOR(project, "(Tensor x, Tensor weight, bool batch_invariant) -> Tensor");

}  // namespace moe
