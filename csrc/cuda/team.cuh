// Neighbouring threads that work on one thing: a power of two of them, within a warp or else whole warps.
#pragma once

#include "cuda/launch.cuh"

namespace moe {

// All threads of the warp make every call, and if kWide all threads of the block.
template <bool kWide>
struct Team {
  using Float = float;
  int size, lane;

  MOE_DEVICE explicit Team(int size) : size(size), lane(threadIdx.x & (size - 1)) {}

  // Among the teams of the block.
  MOE_DEVICE int index() const { return threadIdx.x >> (__ffs(size) - 1); }
  MOE_DEVICE int count() const { return blockDim.x >> (__ffs(size) - 1); }

  MOE_DEVICE void sync() const { kWide ? __syncthreads() : __syncwarp(); }

  // Every lane gets the same bits.
  template <typename T, typename Combine>
  MOE_DEVICE T reduce(T value, Combine combine) const {
    MOE_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      if (!kWide && distance >= size) break;
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    if constexpr (kWide) {
      __shared__ T of_warps[32];
      if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
      __syncthreads();
      const T* const own = of_warps + (threadIdx.x - lane) / 32;
      value = own[0];
      for (int warp = 1; warp < size / 32; ++warp) value = combine(value, own[warp]);
      __syncthreads();
    }
    return value;
  }

  template <typename T>
  MOE_DEVICE T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  template <typename T>
  MOE_DEVICE T max(T value) const {
    return reduce(value, [](T a, T b) { return ::max(a, b); });
  }

  // Where to start in a run of shared memory, so that lanes on runs of 32 words meet in no bank.
  static MOE_DEVICE int bank() { return lane_index(); }
  static MOE_DEVICE void increment(int32_t* counter) { atomicAdd(counter, 1); }
  static MOE_DEVICE void increment_global(int32_t* counter) { atomicAdd(counter, 1); }
};

}  // namespace moe
