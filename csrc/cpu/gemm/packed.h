// A block of many rows, bound by arithmetic. For each chunk of depth, `a` is packed once; then each panel of `b` is
// packed into L1 and met by every tile of rows, while the next panel is fetched from memory.
// Each sum runs through the chunks in order, so its bits do not depend on the block that it falls in.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"

namespace moe::inline MOE_CPU {

// Asks for the cache lines of a panel a few at a time, so that the requests are spread over `steps` calls of step().
class Prefetcher {
 public:
  Prefetcher() = default;

  template <typename Source>
  Prefetcher(const Source& source, Range lines, Range depths, int steps) {
    const auto* const first = source.at(lines.begin, depths.begin);
    const uintptr_t address = reinterpret_cast<uintptr_t>(first);
    run_ = address & -kLine;
    run_bytes_ = address - run_ + (source.transposed ? lines : depths).size() * sizeof *first;
    stride_ = source.stride * sizeof *first;
    runs_left_ = (source.transposed ? depths : lines).size();
    rate_ = ceil_div(runs_left_ * ceil_div(run_bytes_, kLine), steps);
  }

  MOE_INLINE void step() {
    for (int i = 0; i < rate_ && runs_left_ > 0; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(run_ + offset_), 0, 2);
      offset_ += kLine;
      if (offset_ >= run_bytes_) offset_ = 0, run_ += stride_, --runs_left_;
    }
  }

 private:
  static constexpr int kLine = 64;
  uintptr_t run_ = 0;
  int64_t stride_ = 0;
  int offset_ = 0, run_bytes_ = 0, runs_left_ = 0, rate_ = 0;
};

inline constexpr int kStepWords = 4;  // of depth, between prefetches; packing pads to a multiple of it

template <typename Words, int kRows>
[[gnu::noinline]] void multiply_tile(const float* a, const float* panel, int steps, float* sums, int stride, bool first,
                                     Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  RegisterTile<Words, kRows> tile;
  do {
    prefetcher.step();
    MOE_UNROLL
    for (int word = 0; word < kStepWords; ++word, ++a, panel += kPanelColumns) {
      tile.add(a, kChunkWords, [&](int v) MOE_INLINE_LAMBDA { return load(panel + v * kLanes); });
    }
  } while (--steps > 0);
  tile.write(sums, stride, first);
  shared_prefetcher = prefetcher;
}

template <typename A, typename B>
void multiply_packed(const Block& block, const A& a, const B& b, Workspace& space) {
  using Words = typename A::Words;
  constexpr int kChunkDepth = kChunkWords * Words::kDepth;
  const Range all_depths{0, block.product->depth}, columns = block.columns;
  const int rows = block.rows.size(), stride = sums_stride(block);

  for (int depth = 0; depth < all_depths.end; depth += kChunkDepth) {
    const Range depths = all_depths.part(depth, kChunkDepth);
    const int steps = ceil_div(depths.size(), kStepWords * Words::kDepth),
              all_steps = steps * ceil_div(rows, kTileRows);
    pack<Order::kByLine>(a, block.rows, depths, space.a, kChunkWords);

    for (int column = columns.begin; column < columns.end; column += kPanelColumns) {
      const Range panel = columns.part(column, kPanelColumns);
      if (panel.size() < kPanelColumns) std::fill_n(space.panel, steps * kStepWords * kPanelColumns, 0.0f);
      pack<Order::kByDepth>(b, panel, depths, space.panel, kPanelColumns);

      Prefetcher next;
      if (panel.end < columns.end) {
        next = {b, columns.part(panel.end, kPanelColumns), depths, all_steps};
      } else if (depths.end < all_depths.end) {
        next = {b, columns.part(columns.begin, kPanelColumns), all_depths.part(depths.end, kChunkDepth), all_steps};
      }
      float* const sums = space.sums + (column - columns.begin);
      for_each_tile<kTileRows>(rows, [&]<int kRows>(int row) {
        multiply_tile<Words, kRows>(space.a + row * kChunkWords, space.panel, steps, sums + row * stride, stride,
                                    depth == 0, next);
      });
    }
  }
}

}  // namespace moe::inline MOE_CPU
