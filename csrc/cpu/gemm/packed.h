// A block of many rows, or of any if `b` is transposed. Depth is taken in spans, for which `a` is packed once. Each
// panel of `b` is then packed into L1 a chunk at a time and met by every tile of rows, while a later part is fetched
// from memory. A transposed `b` needs no turning, so the first tile packs it in passing. Each sum runs through the
// chunks in order, so its bits do not depend on the block that it falls in.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"
#include "cpu/gemm/prefetcher.h"

namespace moe::inline MOE_CPU {

inline constexpr int kSpanChunks = 8;            // two panels of this depth stay in L2
inline constexpr int kMostSpanWords = 32 << 10;  // of a transposed `b`, so that two spans and the sums stay in L2
inline constexpr int kStepWords = 4;             // of depth, between prefetches

// One chunk of one panel, for all tiles. Rows count from the block's first.
template <typename T>
struct Pass {
  const float* a;
  float* panel;
  int words;
  const T* unpacked;  // not null where the first tile is to pack the panel from here
  int64_t unpacked_stride;
  float* sums;
  int sums_stride;
  bool first;  // `sums` holds nothing yet
  T* out;      // not null where the tiles are finished, and go straight from registers to the output
  int64_t out_stride;
  const T* bias;
};

template <typename Words, int kRows, bool kPacks, typename T>
[[gnu::noinline]] void multiply_tile(const Pass<T>& pass, int row, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  RegisterTile<Words, kRows> tile;
  const float* a = pass.a + row * kChunkWords;
  float* panel = pass.panel;
  const T* unpacked = pass.unpacked;
  const int64_t stride = pass.unpacked_stride;
  const auto add_word = [&]() MOE_INLINE_LAMBDA {
    Vec b[kTileVectors];
    if constexpr (kPacks) {
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; v += 2) Words::across_two(unpacked + v * kLanes, stride, b[v], b[v + 1]);
      unpacked += Words::kDepth * stride;
    }
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v, panel += kLanes) kPacks ? store(panel, b[v]) : void(b[v] = load(panel));
    tile.add(a++, b);
  };
  if (pass.out) {  // a shallow product is bound by writing, so fetch where the next panel goes
    MOE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const T* const next = pass.out + (row + i) * pass.out_stride + kPanelColumns;
      for (size_t byte = 0; byte < kPanelColumns * sizeof(T); byte += kCacheLine) prefetch_to_l2(next, byte);
    }
  }
  int words = pass.words;
  for (; words >= kStepWords; words -= kStepWords) {
    prefetcher.step();
    MOE_UNROLL
    for (int word = 0; word < kStepWords; ++word) add_word();
  }
  _Pragma("GCC unroll 1") for (; words > 0; --words) add_word();
  shared_prefetcher = prefetcher;

  float* const sums = pass.sums + row * pass.sums_stride;
  if (!pass.first) tile.add_from(sums, pass.sums_stride);
  if (!pass.out) return tile.store_to(sums, pass.sums_stride);
  if (pass.bias) tile.add_from(pass.bias, 0);
  tile.store_to(pass.out + row * pass.out_stride, pass.out_stride);
}

// How many words are summed in registers before they join the total. Two levels of short sums lose less than one long
// one. Chunks give those levels to a deep product; a very shallow projection in fp32 gets them from here.
template <typename T>
int words_of_run(const Product& product) {
  const bool shallow = std::is_same_v<T, float> && !product.a.transposed && product.depth < 64;
  return shallow ? kStepWords : kChunkWords;
}

// Fetches the start of a block, if there is one and its `b` is a transposed weight.
template <typename B>
Prefetcher first_span(const Block* block, int steps) {
  if (!block || !block->product->b.transposed || block->product->a.transposed) return {};
  const Range depths{0, block->product->depth};
  return {B(block->product->b, depths.end), block->columns, depths.part(0, block->chunk_words * B::Words::kDepth),
          steps};
}

template <typename Words, typename T, typename B>
void multiply_packed(const Block& block, const Operand<Words, T>& a, const B& b, Workspace& space) {
  const Product& product = *block.product;
  const Range all_depths{0, product.depth}, columns = block.columns;
  const int rows = block.rows.size(), padded_rows = ceil_div(rows, kLanes) * kLanes, stride = sums_stride(block);
  // A longer span reads longer runs of `b`, unless that is transposed.
  const int chunk_depth = block.chunk_words * Words::kDepth;
  const int span_depth = chunk_depth * (b.transposed ? 1 : std::min(kSpanChunks, kBlockRows / padded_rows));
  // Tiles store the columns up to here themselves.
  const int direct_end = product.float_out ? columns.begin : columns.end - columns.size() % kPanelColumns;
  const int run_words = words_of_run<T>(product);

  for (int start = 0; start < all_depths.end; start += span_depth) {
    const Range span = all_depths.part(start, span_depth), next_span = all_depths.part(span.end, span_depth);
    const auto for_each_chunk = [&](const auto& body) {
      float* packed_a = space.a;
      for (int depth = span.begin; depth < span.end; depth += chunk_depth, packed_a += padded_rows * kChunkWords) {
        body(span.part(depth, chunk_depth), packed_a);
      }
    };
    for_each_chunk([&](Range chunk, float* to) { pack<Order::kByLine>(a, block.rows, chunk, to, kChunkWords); });

    // Memory is fetched in runs as long as can be: the next span if `b` is transposed, and else the next panel.
    const int panel_steps = ceil_div(span.size(), kStepWords * Words::kDepth) * ceil_div(rows, kTileRows);
    const int span_steps = panel_steps * ceil_div(columns.size(), kPanelColumns);
    Prefetcher next;
    if (b.transposed) {
      next = next_span.size() ? Prefetcher(b, columns, next_span, span_steps) : first_span<B>(block.next, span_steps);
    }

    for (int column = columns.begin; column < columns.end; column += kPanelColumns) {
      const Range panel = columns.part(column, kPanelColumns);
      const bool last = panel.end == columns.end, whole = panel.size() == kPanelColumns;
      if (!b.transposed) {
        next = {b, columns.part(last ? columns.begin : panel.end, kPanelColumns), last ? next_span : span, panel_steps};
      }

      for_each_chunk([&](Range chunk, const float* packed_a) {
        const int words = ceil_div(chunk.size(), Words::kDepth);
        const bool in_passing = b.transposed && whole && chunk.size() % Words::kDepth == 0;
        if (!whole) std::fill_n(space.panel, words * kPanelColumns, 0.0f);
        if (!in_passing) pack<Order::kByDepth>(b, panel, chunk, space.panel, kPanelColumns);
        for (int word = 0; word < words; word += run_words) {
          const bool finished = panel.end <= direct_end && chunk.end == all_depths.end && word + run_words >= words;
          Pass<T> pass{.a = packed_a + word,
                       .panel = space.panel + word * kPanelColumns,
                       .words = std::min(run_words, words - word),
                       .unpacked_stride = b.stride,
                       .sums = space.sums + (column - columns.begin),
                       .sums_stride = stride,
                       .first = chunk.begin == 0 && word == 0,
                       .out = finished ? out_at<T>(product, block.rows.begin, column) : nullptr,
                       .out_stride = product.columns,
                       .bias = bias_at<T>(product, column)};
          if constexpr (!B::kScaled) {
            if (in_passing) pass.unpacked = b.at(column, chunk.begin + word * Words::kDepth);
          }
          for_each_tile<kTileRows>(rows, [&]<int kRows>(int row) {
            (in_passing && row == 0 ? multiply_tile<Words, kRows, true, T>
                                    : multiply_tile<Words, kRows, false, T>)(pass, row, next);
          });
        }
      });
    }
  }
  write_out<T>(block, {direct_end, columns.end}, space);
}

}  // namespace moe::inline MOE_CPU
