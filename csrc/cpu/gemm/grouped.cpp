// The grouped GEMM and its gradients: one product, or one sum, for each expert.
#include <vector>

#include "cpu/gemm/multiply.h"
#include "cpu/gemm/sum_rows.h"

namespace moe {

void run(const GroupedGemmParams& params, Cpu) {
  const int32_t* const offsets = params.groups.offsets;
  const Weights& weights = params.weights;
  with_type(params.dtype, [&]<typename T> {
    const T* const rows = static_cast<const T*>(params.rows);
    T* const out = static_cast<T*>(params.out);
    std::vector<Product> products;
    for (int expert = 0; expert < params.groups.num_experts; ++expert) {
      const int64_t first = offsets[expert], count = offsets[expert + 1] - first;
      if (count == 0) continue;
      products.push_back(times_weights(rows + first * weights.inputs, count, weights, expert, params.bias,
                                       out + first * weights.outputs));
      products.back().float_out = params.float_out;
    }
    multiply(params.dtype, products, params.options.batch_invariant);
    const int64_t used = offsets[params.groups.num_experts];
    fill_zeros(out + used * weights.outputs, (params.groups.num_rows - used) * weights.outputs);
  });
}

void run(const GroupedOuterParams& params, Cpu) {
  const int32_t* const offsets = params.groups.offsets;
  with_type(params.dtype, [&]<typename T> {
    std::vector<Product> products;
    for (int expert = 0; expert < params.groups.num_experts; ++expert) {
      const int64_t first = offsets[expert];
      products.push_back(outer(static_cast<const T*>(params.left) + first * params.left_width, params.left_width,
                               static_cast<const T*>(params.right) + first * params.right_width, params.right_width,
                               offsets[expert + 1] - first, params.out, expert));
    }
    multiply(params.dtype, products);
  });
}

void run(const GroupedSumParams& params, Cpu) {
  const int32_t* const offsets = params.groups.offsets;
  const int64_t width = params.width;
  with_type(params.dtype, [&]<typename T> {
    for (int expert = 0; expert < params.groups.num_experts; ++expert) {
      sum_rows(static_cast<const T*>(params.rows) + offsets[expert] * width, offsets[expert + 1] - offsets[expert],
               width, nullptr, static_cast<T*>(params.out) + expert * width);
    }
  });
}

}  // namespace moe
