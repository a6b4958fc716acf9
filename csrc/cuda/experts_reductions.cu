// The grid is four runs of blocks, one for each sum, the longest blocks first.
#include "cuda/experts_reductions.cuh"

#include "cuda/unpermute.cuh"

namespace moe {
namespace {

constexpr int kThreads = GroupedSum::kThreads, kWarps = kThreads / 32, kSlotLanes = 8;

// The last expert whose rows begin at or before `row`.
MOE_DEVICE int expert_of(const Groups& groups, int row) {
  int expert = 0;
  for (int step = kMaxExperts / 2; step > 0; step /= 2) {
    if (expert + step < groups.num_experts && groups.offsets[expert + step] <= row) expert += step;
  }
  return expert;
}

template <typename T, int N>
MOE_DEVICE void routing_gradient(const ExpertsReductions& params, uint32_t block) {
  const RoutingGradient& gradient = params.grad_weights;
  const SlotMap& map = params.grad_x.map;
  const uint32_t slot = block * (kThreads / kSlotLanes) + threadIdx.x / kSlotLanes, lane = threadIdx.x % kSlotLanes;
  const bool exists = slot < map.num_tokens * map.k;
  const int row = exists ? map.row_of_slot[slot] : -1;
  float sum = 0;
  if (in_range(row, map.num_rows)) {
    for (int part = lane; part < gradient.parts; part += kSlotLanes)
      sum += gradient.dots[int64_t{row} * gradient.parts + part];
    if (gradient.down_bias) {
      const int64_t d = params.grad_x.width;
      const T* const grad_y = static_cast<const T*>(gradient.grad_y) + slot / map.k * d;
      const T* const bias = static_cast<const T*>(gradient.down_bias) + expert_of(params.groups, row) * d;
      for (int column = lane * N; column < d; column += kSlotLanes * N) {
        const auto left = Pack<T, N>::load(grad_y + column), right = Pack<T, N>::load(bias + column);
        float dot = 0;
        MOE_UNROLL
        for (int i = 0; i < N; ++i) dot = fmaf(left[i], right[i], dot);
        sum += dot;
      }
    }
  }
  sum = sum_across_lanes<kSlotLanes>(sum);
  if (exists && lane == 0) write(gradient.out, slot, sum);
}

struct Launch {
  ExpertsReductions params;
  uint32_t up_bias_end, down_bias_end, weights_end;  // in blocks
};

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) experts_reductions_kernel(const __grid_constant__ Launch launch) {
  ptx::await_previous_kernel();
  const ExpertsReductions& params = launch.params;
  const uint32_t block = blockIdx.x;
  if (block < launch.down_bias_end) {
    const bool up = block < launch.up_bias_end;
    (up ? params.grad_up_bias : params.grad_down_bias).run_block<T, N>(up ? block : block - launch.up_bias_end);
  } else if (block < launch.weights_end) {
    routing_gradient<T, N>(params, block - launch.down_bias_end);
  } else {
    unpermute_share<T, N>(params.grad_x, int64_t{block - launch.weights_end} * kWarps + warp_index());
  }
}

}  // namespace

void run(const ExpertsReductions& params, Cuda target) {
  const UnpermuteParams& grad_x = params.grad_x;
  const RoutingGradient& grad_weights = params.grad_weights;
  const int size = size_of(grad_x.dtype);
  const bool aligned = aligned_16(grad_x.y, grad_weights.grad_y, grad_weights.down_bias, grad_x.width * size,
                                  params.grad_up_bias.rows.width * size);
  with_pack(grad_x.dtype, aligned, [&]<typename T, int N> {
    const int64_t slots = grad_weights.out.data ? grad_x.map.num_tokens * grad_x.map.k : 0;
    const uint32_t up_bias_end = params.grad_up_bias.blocks<N>();
    const uint32_t down_bias_end = up_bias_end + params.grad_down_bias.blocks<N>();
    const uint32_t weights_end = down_bias_end + ceil_div(slots, kThreads / kSlotLanes);
    const uint32_t blocks = weights_end + (grad_x.y ? ceil_div(unpermute_warps<T, N>(grad_x), kWarps) : 0);
    launch(target, experts_reductions_kernel<T, N>, blocks, kThreads, 0,
           Launch{params, up_bias_end, down_bias_end, weights_end});
  });
}

}  // namespace moe
