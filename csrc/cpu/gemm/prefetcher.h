// Fetches the next part of an operand into L2 while the present one is multiplied. The cache lines are asked for in the
// order in which they lie, whatever order they will be read in, and a few at a time, so that no request has to wait.
#pragma once

#include "cpu/gemm/operand.h"

namespace moe::inline MOE_CPU {

class Prefetcher {
 public:
  Prefetcher() = default;

  // Spreads the requests over `steps` calls of step().
  template <typename Source>
  Prefetcher(const Source& source, Range lines, Range depths, int steps) {
    if (depths.size() == 0) return;
    const auto* const first = source.at(lines.begin, depths.begin);
    const uintptr_t address = reinterpret_cast<uintptr_t>(first);
    run_ = address & -kCacheLine;
    run_bytes_ = address - run_ + (source.transposed ? lines : depths).size() * sizeof *first;
    stride_ = source.stride * sizeof *first;
    runs_left_ = (source.transposed ? depths : lines).size();
    rate_ = ceil_div(runs_left_ * ceil_div(run_bytes_, kCacheLine), steps);
  }

  MOE_INLINE void step() {
    for (int i = 0; i < rate_ && runs_left_ > 0; ++i) {
      prefetch_to_l2(reinterpret_cast<const void*>(run_), offset_);
      offset_ += kCacheLine;
      if (offset_ >= run_bytes_) offset_ = 0, run_ += stride_, --runs_left_;
    }
  }

 private:
  uintptr_t run_ = 0;
  int64_t stride_ = 0;
  int offset_ = 0, run_bytes_ = 0, runs_left_ = 0, rate_ = 0;
};

}  // namespace moe::inline MOE_CPU
