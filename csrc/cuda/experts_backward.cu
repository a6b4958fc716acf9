// At most five launches, none of which builds the gathered tokens or the experts' outputs. The first multiplies the
// gathered grad_y by `down`, and its epilogue yields everything that the other four reduce.
#include "common/experts.h"
#include "cuda/experts_reductions.cuh"

namespace moe {

void run(const ExpertsBackwardParams& params, Cuda target) {
  const int d = params.down.outputs, n = params.down.inputs, parts = ceil_div(n, gemm::kDotColumns);
  const auto scratch_if = [&](bool wanted, int64_t row_bytes) {
    return wanted ? target.scratch.bytes(params.groups.num_rows * row_bytes) : nullptr;
  };
  const int size = size_of(params.dtype);
  void* const grad_pre = scratch_if(params.grad_x || params.grad_up || params.grad_up_bias, params.up.outputs * size);
  void* const weighted = scratch_if(params.grad_down, n * size);
  void* const grad_rows = scratch_if(params.grad_x, d * size);
  float* const dots = static_cast<float*>(scratch_if(params.grad_weights.data, parts * sizeof(float)));

  const gemm::Gather gather(params.map);
  const gemm::Rows x = {params.x, d, true}, grad_y = {params.grad_y, d, true},
                   grad_pre_rows = {grad_pre, params.up.outputs};
  const auto multiply = [&](gemm::Problem problem) {
    problem.dtype = params.dtype, problem.groups = params.groups, problem.gather = gather;
    gemm::run(problem, params.options, target);
  };
  const auto weight_gradient = [&](const Weights& weights, gemm::Rows by_output, gemm::Rows by_input, void* out) {
    if (weights.transposed) std::swap(by_output, by_input);
    if (out) multiply({.a = by_output, .b = by_input, .out = out});
  };

  if (grad_pre || weighted || dots) {
    multiply({.a = grad_y,
              .weights = params.down.transpose(),
              .out = weighted,
              .epilogue = gemm::Epilogue::kActivationGradient,
              .activation = params.activation,
              .pre = const_cast<void*>(params.pre),
              .grad_pre = grad_pre,
              .dots = dots,
              .routing_weights = params.weights});
  }
  weight_gradient(params.down, grad_y, {weighted, n}, params.grad_down);
  weight_gradient(params.up, grad_pre_rows, x, params.grad_up);
  if (grad_rows) multiply({.a = grad_pre_rows, .weights = params.up.transpose(), .out = grad_rows});

  run(ExpertsReductions{params.groups,
                        {params.dtype, d, params.map, grad_rows, {}, params.grad_x},
                        {dots, parts, params.grad_y, params.down_bias, params.grad_weights},
                        {params.groups, grad_pre_rows, params.grad_up_bias},
                        {params.groups, grad_y, params.grad_down_bias, gather, params.weights}},
      target);
}

}  // namespace moe
