// out[e] = the sum of e's rows, each gathered and weighted if asked, in fp32 and in a fixed order.
// One block a strip of 8 packs of one expert. Each thread sums every 32nd row, and shared memory joins those sums.
#pragma once

#include "cuda/gemm/scheduler.cuh"

namespace moe {

struct GroupedSum {
  static constexpr int kThreads = 256, kLanes = 8, kRowsAtOnce = kThreads / kLanes;

  Groups groups;
  gemm::Rows rows;
  void* out;            // null if it is not wanted
  gemm::Gather gather;  // this and the weights, where the rows are gathered
  AnyFloats weights;

  template <int N>
  MOE_INLINE int strips() const {
    return ceil_div(rows.width, kLanes * N);
  }

  template <int N>
  MOE_INLINE int64_t blocks() const {
    return out ? int64_t{groups.num_experts} * strips<N>() : 0;
  }

  template <typename T, int N>
  MOE_DEVICE void run_block(uint32_t block) const {
    __shared__ float partial[kThreads / 32][kLanes * N + 1];
    const int expert = block / strips<N>(), strip = block % strips<N>() * (kLanes * N);
    const int place = threadIdx.x % kLanes * N;
    const gemm::Span group = gemm::clamped_group(groups, expert);

    float sums[N] = {};
    if (strip + place < rows.width) {
#pragma unroll 4
      for (int row = group.begin + threadIdx.x / kLanes; row < group.end; row += kRowsAtOnce) {
        const int slot = rows.gathered ? gather.slot(row, group.end) : 0;
        if (rows.gathered && !gather.exists(slot)) continue;
        const int64_t line = rows.gathered ? gather.token(slot) : row;
        const float weight = rows.gathered ? read(weights, slot) : 1;
        const auto values = Pack<T, N>::load(static_cast<const T*>(rows.data) + line * rows.width + strip + place);
        MOE_UNROLL
        for (int i = 0; i < N; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
      }
    }
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      for (int distance = kLanes; distance < 32; distance *= 2)
        sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
      if (lane_index() < kLanes) partial[threadIdx.x / 32][place + i] = sums[i];
    }
    __syncthreads();

    if (threadIdx.x >= kLanes * N || strip + int(threadIdx.x) >= rows.width) return;
    float sum = 0;
    for (const auto& of_warp : partial) sum += of_warp[threadIdx.x];
    static_cast<T*>(out)[int64_t{expert} * rows.width + strip + threadIdx.x] = T(sum);
  }
};

}  // namespace moe
