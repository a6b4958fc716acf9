// rows[row_of_slot[t, j]] = weights[t, j] * x[t], with optional dot products; see common/permute.h.
// A warp reads a segment of a token once and writes it to the token's k rows. With dot products it takes the whole
// token, which fixes the order of their sums. The warps after those zero the rows that belong to no slot.
#include "common/permute.h"
#include "cuda/segment.cuh"

namespace moe {
namespace {

constexpr int kWarps = 4;
constexpr int kRowsToZero = 8;  // of one warp

struct Arguments : PermuteParams {
  int segments, warps_per_token;
};

template <typename T, int N>
MOE_DEVICE float dot(const Segment<T, N>& a, const Segment<T, N>& b) {
  float sum = 0;
  MOE_UNROLL
  for (int i = 0; i < Segment<T, N>::kPacks * N; ++i) sum = fmaf(a.packs[i / N][i % N], b.packs[i / N][i % N], sum);
  return sum_across_lanes(sum);
}

template <typename T, int N>
MOE_DEVICE void spread_token(const Arguments& args, int64_t token, int first_segment) {
  const SlotMap& map = args.map;
  for (int first = 0; first < map.k; first += 32) {
    // Lane j holds choice first + j.
    const int choices = min(32, map.k - first);
    const int64_t slot = token * map.k + first + lane_index();
    const bool has_slot = lane_index() < choices;
    const int my_row = has_slot ? map.row_of_slot[slot] : -1;
    const float my_weight = has_slot && args.weights.data ? read(args.weights, slot) : 1;
    float my_dot = 0;

    for (int segment = first_segment; segment < args.segments; segment += args.warps_per_token) {
      Segment<T, N> x;
      x.load(args.x, token, args.width, segment);
      for (int j = 0; j < choices; ++j) {
        const int row = __shfl_sync(kAllLanes, my_row, j);
        if (!in_range(row, map.num_rows)) continue;
        Segment<T, N> other;
        if (args.dots.data) other.load(args.other, row, args.width, segment);
        if (args.rows && args.weights.data) {
          SegmentSum<T, N> scaled;
          scaled.add(__shfl_sync(kAllLanes, my_weight, j), x);
          scaled.round().store(args.rows, row, args.width, segment);
        } else if (args.rows) {
          x.store(args.rows, row, args.width, segment);
        }
        if (args.dots.data) {
          const float part = dot(x, other);
          if (lane_index() == j) my_dot += part;
        }
      }
    }
    if (args.dots.data && has_slot) write(args.dots, slot, my_dot);
  }
}

template <typename T, int N>
MOE_DEVICE void zero_unused_rows(const Arguments& args, int64_t first_row) {
  const SlotMap& map = args.map;
  const int64_t my_row = first_row + lane_index();
  const bool unused =
      lane_index() < kRowsToZero && my_row < map.num_rows && !in_range(map.slot_of_row[my_row], map.num_tokens * map.k);
  for (unsigned left = __ballot_sync(kAllLanes, unused); left; left &= left - 1) {
    for (int segment = 0; segment < args.segments; ++segment) {
      Segment<T, N>().store(args.rows, first_row + __ffs(left) - 1, args.width, segment);
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(32 * kWarps) permute_kernel(const Arguments args) {
  ptx::await_previous_kernel();
  const int64_t warp = int64_t{blockIdx.x} * kWarps + warp_index();
  const int64_t token_warps = args.map.num_tokens * args.warps_per_token;
  if (warp < token_warps) {
    spread_token<T, N>(args, warp / args.warps_per_token, warp % args.warps_per_token);
  } else if (args.rows) {
    zero_unused_rows<T, N>(args, (warp - token_warps) * kRowsToZero);
  }
}

}  // namespace

void run(const PermuteParams& params, Cuda target) {
  const bool aligned = aligned_16(params.x, params.rows, params.other, params.width * size_of(params.dtype));
  with_pack(params.dtype, aligned, [&]<typename T, int N> {
    const int segments = ceil_div(params.width, Segment<T, N>::kColumns);
    const Arguments args = {params, segments, params.dots.data ? 1 : segments};
    const int64_t warps = params.map.num_tokens * args.warps_per_token + ceil_div(params.map.num_rows, kRowsToZero);
    launch(target, permute_kernel<T, N>, ceil_div(warps, kWarps), 32 * kWarps, 0, args);
  });
}

}  // namespace moe
