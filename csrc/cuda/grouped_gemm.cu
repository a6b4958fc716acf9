#include "cuda/grouped_sum.cuh"
#include "cuda/segment.cuh"

namespace moe {
namespace {

template <typename T, int N>
__global__ void __launch_bounds__(GroupedSum::kThreads) grouped_sum_kernel(const __grid_constant__ GroupedSum sum) {
  ptx::await_previous_kernel();
  sum.run_block<T, N>(blockIdx.x);
}

}  // namespace

void run(const GroupedGemmParams& params, Cuda target) {
  gemm::run({.dtype = params.dtype,
             .groups = params.groups,
             .a = {params.rows, params.weights.inputs},
             .weights = params.weights,
             .bias = params.bias,
             .out = params.out,
             .zero_spare_rows = true},
            params.options, target);
}

void run(const GroupedOuterParams& params, Cuda target) {
  gemm::run({.dtype = params.dtype,
             .groups = params.groups,
             .a = {params.left, params.left_width},
             .b = {params.right, params.right_width},
             .out = params.out},
            params.options, target);
}

void run(const GroupedSumParams& params, Cuda target) {
  const GroupedSum sum = {params.groups, {params.rows, params.width}, params.out};
  with_pack(params.dtype, aligned_16(params.rows, params.width * size_of(params.dtype)), [&]<typename T, int N> {
    launch(target, grouped_sum_kernel<T, N>, sum.blocks<N>(), GroupedSum::kThreads, 0, sum);
  });
}

}  // namespace moe
