// y[t] = sum over j of weights[t, j] * rows[row_of_slot[t, j]], accumulated in fp32.
// One warp a segment of a token. Gathering instead of scatter-adding fixes the order of the sum.
#pragma once

#include "common/permute.h"
#include "cuda/segment.cuh"

namespace moe {

template <typename T, int N>
MOE_DEVICE void unpermute_segment(const UnpermuteParams& params, int64_t token, int segment) {
  constexpr int kInFlight = 4;  // rows loaded before the first is used
  const SlotMap& map = params.map;
  SegmentSum<T, N> sum;
  for (int first = 0; first < map.k; first += 32) {
    // Lane j holds choice first + j.
    const int choices = min(32, map.k - first);
    const int64_t slot = token * map.k + first + lane_index();
    const bool has_slot = lane_index() < choices;
    const int my_row = has_slot ? map.row_of_slot[slot] : -1;
    const float my_weight = has_slot && params.weights.data ? read(params.weights, slot) : 1;

    for (int j = 0; j < choices; j += kInFlight) {
      Segment<T, N> terms[kInFlight];
      bool placed[kInFlight];
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int row = __shfl_sync(kAllLanes, my_row, j + i);
        placed[i] = in_range(row, map.num_rows);
        if (placed[i]) terms[i].load(params.rows, row, params.width, segment);
      }
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(kAllLanes, my_weight, j + i);
        if (placed[i]) sum.add(weight, terms[i]);
      }
    }
  }
  sum.round().store(params.y, token, params.width, segment);
}

template <typename T, int N>
MOE_INLINE int64_t unpermute_warps(const UnpermuteParams& params) {
  return params.map.num_tokens * ceil_div(params.width, Segment<T, N>::kColumns);
}

// The share of warp `warp`, of unpermute_warps() or more.
template <typename T, int N>
MOE_DEVICE void unpermute_share(const UnpermuteParams& params, int64_t warp) {
  const int segments = ceil_div(params.width, Segment<T, N>::kColumns);
  if (warp < unpermute_warps<T, N>(params)) unpermute_segment<T, N>(params, warp / segments, warp % segments);
}

}  // namespace moe
