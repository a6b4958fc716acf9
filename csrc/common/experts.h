// The experts' whole MLP, from tokens to tokens. For the row r of slot (t, j), whose expert is e:
//   pre[r] = up[e] @ x[t] + up_bias[e]
//   y[t]  += weights[t, j] * (down[e] @ activation(pre[r]) + down_bias[e]), in the same order on every run
#pragma once

#include "common/activation.h"
#include "common/grouped_gemm.h"
#include "common/permute.h"

namespace moe {

// d is down.outputs, n is down.inputs, and up.outputs is n * activation.inputs().
struct ExpertsInputs {
  DType dtype;
  Groups groups;
  SlotMap map;
  const void* x;      // [num_tokens, d]
  AnyFloats weights;  // [num_tokens, k]
  Weights up, down;
  const void* up_bias;    // [num_experts, up.outputs], or null
  const void* down_bias;  // [num_experts, d], or null
  Activation activation;
  GemmOptions options;
};

struct ExpertsForwardParams : ExpertsInputs {
  void* pre;  // [num_rows, up.outputs], or null. Rows past offsets[num_experts] are neither written nor read.
  void* y;    // [num_tokens, d]
};
MOE_DECLARE_WIDE_KERNEL(ExpertsForwardParams);

// Each gradient has its input's shape and type, and is null where it is not wanted. The two weight gradients are dense,
// and transposed in memory where their weights are. A slot with no row gets a weight gradient of zero.
struct ExpertsBackwardParams : ExpertsInputs {
  const void* pre;
  const void* grad_y;
  void* grad_x;
  AnyFloats grad_weights;
  void *grad_up, *grad_down, *grad_up_bias, *grad_down_bias;
};
MOE_DECLARE_WIDE_KERNEL(ExpertsBackwardParams);

}  // namespace moe
