// The statistics' counts. A thread takes a token, a block counts in shared memory, and then adds that to the totals.
#include <algorithm>

#include "common/tally.h"
#include "cuda/collective.cuh"

namespace moe {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) tally_kernel(const __grid_constant__ TallyParams params) {
  extern __shared__ int32_t counts[];
  for (int column = threadIdx.x; column < params.columns(); column += kThreads) counts[column] = 0;
  __syncthreads();
  ptx::await_previous_kernel();
  for_each_in_grid(params.num_tokens, [&](int token) {
    params.count(token, [&](int column, int amount) {
      if (amount) atomicAdd(counts + column, amount);
    });
  });
  __syncthreads();
  auto* const totals = reinterpret_cast<unsigned long long*>(params.totals);
  for (int column = threadIdx.x; column < params.columns(); column += kThreads) {
    if (counts[column]) atomicAdd(totals + column, counts[column]);
  }
}

}  // namespace

void run(const TallyParams& params, Cuda target) {
  const int blocks = std::min(ceil_div(params.num_tokens, kThreads), device_info(target.device).multiprocessors);
  launch(target, tally_kernel, blocks, kThreads, params.columns() * sizeof(int32_t), params);
}

}  // namespace moe
