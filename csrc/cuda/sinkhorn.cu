// All of Sinkhorn's iterations in one launch, with one grid barrier each. Every block keeps its own copy of the shift,
// and updates it from all blocks' sums in the same order.
#include <algorithm>

#include "common/balancing.h"
#include "cuda/collective.cuh"
#include "cuda/row.cuh"

namespace moe {
namespace {

struct Arguments : SinkhornParams {
  RowLayout layout;
  float* block_sums;  // [2, blocks, experts]: one half is read while the other is written
};

template <typename Row>
__global__ void __launch_bounds__(kRowThreads, 2) sinkhorn_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) int32_t shared[];
  const int experts = args.logits.num_experts, tokens = args.logits.num_tokens;
  float* const shift = reinterpret_cast<float*>(shared + args.layout.shared_words());
  float* const sums = shift + experts;
  Row row(args.logits, args.layout, shared);
  for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) shift[expert] = 0;
  ptx::await_previous_kernel();

  for (int iteration = 0; iteration < args.iterations; ++iteration) {
    __syncthreads();
    row.each([&](int i) { row.sums[i] = 0; });
    for (int first = blockIdx.x * args.layout.rows; first < tokens; first += gridDim.x * args.layout.rows) {
      if (row.seek(first, tokens)) sinkhorn_row(args.logits, row, shift);
    }
    float* const block_sums = args.block_sums + iteration % 2 * gridDim.x * experts;
    row.total_sums(shared, [&](int expert, float total) { block_sums[blockIdx.x * experts + expert] = total; });
    sync_grid();

    float total = 0;
    for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) {
      float sum = 0;
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) sum += block_sums[block * experts + expert];
      total += sums[expert] = sum;
    }
    total = Team<true>(kRowThreads).sum(total);
    for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) {
      shift[expert] += sinkhorn_step(sums[expert], total, experts);
    }
  }
  if (blockIdx.x > 0) return;
  for (int expert = threadIdx.x; expert < experts; expert += kRowThreads) args.shift[expert] = shift[expert];
}

}  // namespace

void run(const SinkhornParams& params, Cuda target) {
  const int experts = params.logits.num_experts;
  const RowLayout layout(experts, 0, 0);
  const int blocks =
      std::clamp(ceil_div(params.logits.num_tokens, layout.rows), 1, device_info(target.device).multiprocessors);
  const Arguments args = {params, layout, target.scratch.array<float>(2 * blocks * experts)};
  layout.with_row([&]<typename Row> {
    launch(target, sinkhorn_kernel<Row>, blocks, kRowThreads, 4 * (layout.shared_words() + 2 * experts), args,
           /*cooperative=*/blocks > 1);
  });
}

}  // namespace moe
