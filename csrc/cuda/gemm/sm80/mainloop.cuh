// The reduction of one tile: a ring of stages filled by cp.async, and fragments read one slice ahead of their use.
// Every tile adds a row's products in the same order, which is what makes this family batch-invariant.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sm80/fragments.cuh"
#include "cuda/gemm/sm80/loader.cuh"

namespace moe::gemm::sm80 {

// Sums each block of the depth apart, then adds it to the total. That applies fp8's scales, and for fp32 keeps
// the rounding error of a long reduction as low as that of a blocked BLAS.
template <typename C>
class BlockSums {
 public:
  static constexpr int kBlock = sizeof(typename C::T) == 4 ? 64 : kScaleBlock, kSteps = kBlock / C::kDepth;
  typename C::Sums sums = {};

  MOE_DEVICE BlockSums(const Problem& problem, const Work& work) {
    if constexpr (C::kFp8) {
      const Weights& weights = problem.weights;
      const int across = ceil_div(weights.inputs, kScaleBlock), down = ceil_div(weights.outputs, kScaleBlock);
      scales_ = weights.scales + int64_t{work.expert} * down * across;
      MOE_UNROLL
      for (int j = 0; j < C::kBlocksAcross; ++j) {
        const int column = C::columns_at(problem, work, C::warp_column() + 8 * j).begin;
        scale_row_[j] = min(column / kScaleBlock, down - 1) * across;
      }
    }
  }

  MOE_DEVICE void load_scales(int step) {
    if (step % kSteps != 0) return;
    MOE_UNROLL
    for (int j = 0; j < C::kBlocksAcross; ++j) scale_[j] = scales_[scale_row_[j] + step / (kScaleBlock / C::kDepth)];
  }

  MOE_DEVICE void end_step(int step, int steps, typename C::Sums& total) {
    if ((step + 1) % kSteps != 0 && step + 1 != steps) return;
    C::each_sum([&](int i, int j, int k) {
      const float scale = C::kFp8 ? scale_[j] * kWidenedFp8Scale<typename C::T> : 1;
      total[i][j][k] = fmaf(scale, sums[i][j][k], total[i][j][k]);
      sums[i][j][k] = 0;
    });
  }

 private:
  const float* scales_;
  int scale_row_[C::kBlocksAcross];
  float scale_[C::kBlocksAcross];
};

template <typename C>
MOE_DEVICE void start_sums(const Problem& problem, const Work& work, typename C::Sums& sums) {
  float bias[C::kBlocksAcross][2] = {};
  if (C::kLayout != Layout::kOuter && has_bias(problem, work)) {
    MOE_UNROLL
    for (int j = 0; j < 2 * C::kBlocksAcross; ++j) {
      const int place = C::warp_column() + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
      bias[j / 2][j % 2] = bias_of<typename C::T>(problem, work, C::columns_at(problem, work, place));
    }
  }
  C::each_sum([&](int i, int j, int k) { sums[i][j][k] = bias[j][k % 2]; });
}

// Leaves no copy in flight, but other warps may still be reading the stages.
template <typename C>
MOE_DEVICE void multiply_tile(const Problem& problem, const Work& work, bool aligned, char* shared,
                              typename C::Sums& sums) {
  constexpr int kSlices = C::kDepth / Fragments<C>::kDepth, kAhead = C::kStages - 1;
  constexpr bool kBlocked = C::kPrecision != Precision::kTensor;
  static_assert(kSlices % 2 == 0);
  const int steps = ceil_div(work.depth.size(), C::kDepth);
  const auto stage = [&](int index) { return shared + index * C::kStageBytes; };

  // The weights set out first: they need neither the previous kernel's results nor the gather's indices.
  auto b = b_loader<C>(problem, work);
#pragma unroll 1
  for (int step = 0; step < min(kAhead, steps); ++step) b.load_next(stage(step) + C::A::kBytes, aligned);
  if (problem.follows_own_launch) ptx::await_previous_kernel();
  auto a = a_loader<C>(problem, work);
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) a.load_next(stage(step), aligned);
    ptx::commit_copies();
  }
  start_sums<C>(problem, work, sums);
  BlockSums<C> block(problem, work);

  Fragments<C> fragments[2];
  ptx::await_copies<kAhead - 1>();
  __syncthreads();
  fragments[0].load(stage(0), 0);

  int reading = 0, writing = kAhead;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // The previous step's barrier came after its last read, so its stage is free.
    if (step + kAhead < steps) {
      a.load_next(stage(writing), aligned);
      b.load_next(stage(writing) + C::A::kBytes, aligned);
    }
    ptx::commit_copies();
    if constexpr (C::kFp8) block.load_scales(step);

    MOE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == kSlices - 1) {
        ptx::await_copies<kAhead - 1>();
        __syncthreads();
        writing = reading;
        reading = reading == kAhead ? 0 : reading + 1;
      }
      fragments[(slice + 1) % 2].load(stage(reading), (slice + 1) % kSlices * Fragments<C>::kDepth);
      fragments[slice % 2].multiply(kBlocked ? block.sums : sums);
    }
    if constexpr (kBlocked) block.end_step(step, steps, sums);
  }
}

}  // namespace moe::gemm::sm80
