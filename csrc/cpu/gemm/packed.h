// A block of many rows, bound by arithmetic. Depth is taken in spans of as many chunks as there is room for of `a`,
// which is packed once. Each panel of `b` is then packed into L1 a chunk at a time and met by every tile of rows, while
// the next panel is fetched from memory.
// Each sum runs through the chunks in order, so its bits do not depend on the block that it falls in.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/prefetcher.h"

namespace moe::inline MOE_CPU {

inline constexpr int kSpanChunks = 8;  // two panels of this depth stay in L2
inline constexpr int kStepWords = 4;   // of depth, between prefetches; packing pads to a multiple of it

// Where the tiles of one chunk and panel go. Rows count from the block's first.
template <typename T>
struct Destination {
  float* sums;
  int sums_stride;
  bool first;  // `sums` holds nothing yet
  T* out;      // not null where the tiles are finished, and go straight from registers to the output
  int64_t out_stride;
  const T* bias;
};

template <typename Words, int kRows, typename T>
[[gnu::noinline]] void multiply_tile(const float* a, const float* panel, int steps, const Destination<T>& to, int row,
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
  shared_prefetcher = prefetcher;

  float* const sums = to.sums + row * to.sums_stride;
  if (!to.first) tile.add_from(sums, to.sums_stride);
  if (!to.out) return tile.store_to(sums, to.sums_stride);
  if (to.bias) tile.add_from(to.bias, 0);
  tile.store_to(to.out + row * to.out_stride, to.out_stride);
}

// How many steps are summed in registers before they join the total. Two levels of short sums lose less than one long
// one. Chunks give those levels to a deep product; a very shallow projection in fp32 gets them from here.
template <typename T>
int steps_of_run(const Product& product) {
  const bool shallow = std::is_same_v<T, float> && !product.a.transposed && product.depth < 64;
  return shallow ? 1 : kChunkWords / kStepWords;
}

template <typename Words, typename T, typename B>
void multiply_packed(const Block& block, const Operand<Words, T>& a, const B& b, Workspace& space) {
  constexpr int kChunkDepth = kChunkWords * Words::kDepth, kStepDepth = kStepWords * Words::kDepth;
  const Product& product = *block.product;
  const Range all_depths{0, product.depth}, columns = block.columns;
  const int rows = block.rows.size(), padded_rows = ceil_div(rows, kLanes) * kLanes, stride = sums_stride(block);
  // A longer span reads longer runs of `b`, unless that is transposed.
  const int span_depth = kChunkDepth * (b.transposed ? 1 : std::min(kSpanChunks, kBlockRows / padded_rows));
  const int run_steps = steps_of_run<T>(product);

  for (int start = 0; start < all_depths.end; start += span_depth) {
    const Range span = all_depths.part(start, span_depth);
    const auto for_each_chunk = [&](const auto& body) {
      float* packed_a = space.a;
      for (int depth = span.begin; depth < span.end; depth += kChunkDepth, packed_a += padded_rows * kChunkWords) {
        body(span.part(depth, kChunkDepth), packed_a);
      }
    };
    for_each_chunk([&](Range chunk, float* to) { pack<Order::kByLine>(a, block.rows, chunk, to, kChunkWords); });

    for (int column = columns.begin; column < columns.end; column += kPanelColumns) {
      const Range panel = columns.part(column, kPanelColumns);
      const bool last = panel.end == columns.end;
      Prefetcher next(b, columns.part(last ? columns.begin : panel.end, kPanelColumns),
                      last ? all_depths.part(span.end, span_depth) : span,
                      ceil_div(span.size(), kStepDepth) * ceil_div(rows, kTileRows));
      const bool whole = panel.size() == kPanelColumns;

      for_each_chunk([&](Range chunk, const float* packed_a) {
        const int steps = ceil_div(chunk.size(), kStepDepth);
        if (!whole) std::fill_n(space.panel, steps * kStepWords * kPanelColumns, 0.0f);
        pack<Order::kByDepth>(b, panel, chunk, space.panel, kPanelColumns);
        for (int step = 0; step < steps; step += run_steps) {
          const bool finished = whole && chunk.end == all_depths.end && step + run_steps >= steps;
          const Destination<T> to{space.sums + (column - columns.begin),
                                  stride,
                                  chunk.begin == 0 && step == 0,
                                  finished ? out_at<T>(product, block.rows.begin, column) : nullptr,
                                  product.columns,
                                  bias_at<T>(product, column)};
          const int word = step * kStepWords;
          for_each_tile<kTileRows>(rows, [&]<int kRows>(int row) {
            multiply_tile<Words, kRows>(packed_a + row * kChunkWords + word, space.panel + word * kPanelColumns,
                                        std::min(run_steps, steps - step), to, row, next);
          });
        }
      });
    }
  }
  write_out<T>(block, {columns.end - columns.size() % kPanelColumns, columns.end}, space);
}

}  // namespace moe::inline MOE_CPU
