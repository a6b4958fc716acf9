// Threads that work on one thing: a power of two of them.
#pragma once

#include "cuda/launch.cuh"

namespace moe {

// Neighbours within a warp or, if kWide, whole warps. All threads of the warp make every call, and if kWide all threads
// of the block.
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

// Here neighbouring threads are in neighbouring teams. The size is 1, or gives a team as many lanes in each warp of the
// block's kThreads. All threads of the block make every call.
template <int kThreads>
struct SpreadTeam {
  using Float = float;
  int size, lane;

  MOE_DEVICE explicit SpreadTeam(int size) : size(size), lane(threadIdx.x / count()) {}

  MOE_DEVICE int count() const { return kThreads >> (__ffs(size) - 1); }
  MOE_DEVICE int index() const { return threadIdx.x & (count() - 1); }

  // Every lane gets the same bits.
  template <typename T>
  MOE_DEVICE T sum(T value) const {
    if (size == 1) return value;
    for (int distance = count(); distance < 32; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
    __shared__ T parts[kThreads];
    parts[threadIdx.x] = value;
    __syncthreads();
    value = 0;
    MOE_UNROLL
    for (int first = 0; first < kThreads; first += 32) value += parts[first + lane_index()];
    __syncthreads();
    return value;
  }
};

}  // namespace moe
