// Scans over a warp or a block, and the ways in which the blocks of a grid meet.
#pragma once

#include <cooperative_groups.h>

#include "cuda/launch.cuh"

namespace moe {

// Needs a cooperative launch if there is more than one block. That waits until all blocks fit, so a kernel asks for
// half of the card at most: a collective may hold the rest until later work of this process has run.
MOE_DEVICE void sync_grid() {
  if (gridDim.x == 1) return __syncthreads();
  cooperative_groups::this_grid().sync();
}

// Adds the block's `share` to a counter. True in the block that brings it to `total`, which then sees what all wrote.
MOE_DEVICE bool arrives_last(int32_t* counter, int share, int total) {
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicAdd(counter, share) + share == total;
  if (last) __threadfence();
  return __syncthreads_or(last);
}

// Calls body(i) for each i below `count`, shared out among all threads of the grid.
template <typename Body>
MOE_DEVICE void for_each_in_grid(int64_t count, Body body) {
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) body(i);
}

struct Plus {
  MOE_DEVICE int operator()(int a, int b) const { return a + b; }
};

struct Minimum {
  MOE_DEVICE int operator()(int a, int b) const { return min(a, b); }
};

// Inclusive.
template <typename Combine = Plus>
MOE_DEVICE int scan_warp(int value, Combine combine = {}) {
  MOE_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(earlier, value);
  }
  return value;
}

// Inclusive, continuing from `carry`, which then includes the whole block.
template <typename Combine = Plus>
MOE_DEVICE int scan_block(int value, int& carry, Combine combine = {}) {
  __shared__ int warp_totals[32];
  const int warp = warp_index(), warps = blockDim.x / 32;
  value = scan_warp(value, combine);
  if (lane_index() == 31) warp_totals[warp] = value;
  __syncthreads();
  const int totals = combine(carry, scan_warp(warp_totals[min(lane_index(), warps - 1)], combine));
  __syncthreads();
  const int before = __shfl_sync(kAllLanes, totals, max(warp - 1, 0));
  value = combine(warp ? before : carry, value);
  carry = __shfl_sync(kAllLanes, totals, warps - 1);
  return value;
}

}  // namespace moe
