// Quantile balancing's histogram. Each team counts tokens into it.
#include <algorithm>

#include "common/balancing.h"
#include "cuda/row.cuh"

namespace moe {
namespace {

struct Arguments : MarginHistogramParams {
  RowLayout layout;
};

template <typename Row>
__global__ void __launch_bounds__(kRowThreads, 2) margin_histogram_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) int32_t shared[];
  const int tokens = args.logits.num_tokens;
  Row row(args.logits, args.layout, shared);
  ptx::await_previous_kernel();
  for (int first = blockIdx.x * args.layout.rows; first < tokens; first += gridDim.x * args.layout.rows) {
    if (row.seek(first, tokens)) margin_histogram_row(args, row);
  }
}

}  // namespace

void run(const MarginHistogramParams& params, Cuda target) {
  const RowLayout layout(params.logits.num_experts, params.k, 0);
  const int shared_bytes = 4 * layout.shared_words();
  const int blocks = std::min(ceil_div(params.logits.num_tokens, layout.rows), resident_blocks(target, shared_bytes));
  const size_t bytes = sizeof *params.histogram * params.logits.num_experts * params.bins;
  check_cuda(cudaMemsetAsync(params.histogram, 0, bytes, static_cast<cudaStream_t>(target.stream)));
  layout.with_row([&]<typename Row> {
    launch(target, margin_histogram_kernel<Row>, blocks, kRowThreads, shared_bytes, Arguments{params, layout});
  });
}

}  // namespace moe
