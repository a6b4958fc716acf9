// The logits' gradient, through the weights and every loss. A team takes a token; see cuda/row.cuh.
#include "common/gate_backward.h"
#include "cuda/row.cuh"

namespace moe {
namespace {

struct Arguments : GateBackwardParams {
  RowLayout layout;
};

template <typename Row>
__global__ void __launch_bounds__(kRowThreads, 2) gate_backward_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) int32_t shared[];
  Row row(args.logits, args.layout, shared);
  ptx::await_previous_kernel();
  if (!row.seek(blockIdx.x * args.layout.rows, args.logits.num_tokens)) return;
  gate_row_backward(args, row, row.token() / args.group_tokens);
}

}  // namespace

void run(const GateBackwardParams& params, Cuda target) {
  const RowLayout layout(params.logits.num_experts, params.k, 0);
  layout.with_row([&]<typename Row> {
    launch(target, gate_backward_kernel<Row>, ceil_div(params.logits.num_tokens, layout.rows), kRowThreads,
           4 * layout.shared_words(), Arguments{params, layout});
  });
}

}  // namespace moe
