// Runs a list of products on all threads, and builds the two kinds that the experts need.
#pragma once

#include <span>

#include "common/grouped_gemm.h"
#include "common/product.h"
#include "cpu/vec.h"

namespace moe::inline MOE_CPU {

// With `batch_invariant`, a row of the output has the same bits whatever other rows its product has.
void multiply(DType dtype, std::span<const Product> products, bool batch_invariant = false);

// out = rows @ weights[expert]^T + biases[expert]. `biases` may be null.
template <typename T>
Product times_weights(const T* rows, int count, const Weights& weights, int expert, const void* biases, T* out) {
  Matrix b{static_cast<const char*>(weights.data) + expert * weights.expert_stride * (weights.scales ? 1 : sizeof(T)),
           weights.stride, weights.transposed};
  if (weights.scales) {
    b.scales = weights.scales +
               int64_t{expert} * ceil_div(weights.outputs, kScaleBlock) * ceil_div(weights.inputs, kScaleBlock);
  }
  const T* const bias = biases ? static_cast<const T*>(biases) + int64_t{expert} * weights.outputs : nullptr;
  return {{rows, weights.inputs}, b, count, weights.outputs, weights.inputs, bias, out};
}

// stack[expert] = left^T @ right, over `count` rows of each.
template <typename T>
Product outer(const T* left, int left_width, const T* right, int right_width, int count, void* stack, int expert) {
  T* const out = static_cast<T*>(stack) + int64_t{expert} * left_width * right_width;
  return {{left, left_width, true}, {right, right_width, true}, left_width, right_width, count, nullptr, out};
}

}  // namespace moe::inline MOE_CPU
