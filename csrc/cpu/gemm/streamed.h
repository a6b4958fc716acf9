// A block of few rows, bound by reading `b`. Only `a` is packed; `b` goes from memory to registers in the order in
// which it lies: as dot products with a few of its lines at a time or, if it is transposed, as sweeps over the columns
// with a few depths at a time.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"

namespace moe::inline MOE_CPU {

inline constexpr int kStreamedRows = 8;      // packing `b` pays above this
inline constexpr int kStreamedWords = 2048;  // of each row of `a` at a time
inline constexpr int kStreamedStride = kStreamedWords + kLanes;
static_assert(std::max(kStreamedRows, kLanes) * kStreamedStride <= kBlockRows * kChunkWords);

inline constexpr int kDotRows = kLanes == 16 ? 6 : 3;
inline constexpr int kDotLines = 4;
inline constexpr int kSweepWords = 8;

// Dot products of kRows rows of `a` with the given lines of `b`, into sums[row * stride + line].
template <int kRows, typename B>
MOE_INLINE void dot_lines(const float* a, const B& b, const int (&lines)[kDotLines], Range depths,
                          float (&dots)[kRows][kDotLines]) {
  using Words = typename B::Words;
  Vec sums[kRows][kDotLines] = {};
  float scales[kDotLines];
  const auto add = [&](int depth, int count) MOE_INLINE_LAMBDA {
    MOE_UNROLL
    for (int i = 0; i < kDotLines; ++i) {
      const auto* const from = b.data + lines[i] * b.stride + depth;
      __builtin_prefetch(reinterpret_cast<const char*>(from) + 1024, 0, 3);
      const Vec words = Words::along(from, count, scales[i]);
      MOE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[row][i] = Words::multiply_add(load(a + row * kStreamedStride), words, sums[row][i]);
      }
    }
    a += kLanes;
  };

  constexpr int kSpan = B::kScaled ? kScaleBlock : kWhole;
  for (int depth = depths.begin; depth < depths.end;) {
    const int end = depths.part(depth, kSpan).end;
    for (int i = 0; i < kDotLines; ++i) scales[i] = b.scale(lines[i], depth);
    for (; depth + B::kVectorDepth <= end; depth += B::kVectorDepth) add(depth, kWhole);
    if (depth < end) add(depth, end - depth);
    depth = end;
  }
  MOE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    MOE_UNROLL
    for (int i = 0; i < kDotLines; ++i) dots[row][i] = sum_lanes(sums[row][i]);
  }
}

// Each of the kDotLines lines comes from its own part of the block, so that memory is read in that many long streams.
template <typename B>
void dot_columns(const Block& block, const B b, Range depths, Workspace& space) {
  const Range columns = block.columns;
  const int part = ceil_div(columns.size(), kDotLines), stride = sums_stride(block);
  for (int first = 0; first < part; ++first) {
    int lines[kDotLines];
    for (int i = 0; i < kDotLines; ++i) lines[i] = std::min(columns.begin + first + i * part, columns.end - 1);
    for_each_tile<kDotRows>(block.rows.size(), [&]<int kRows>(int first_row) {
      float dots[kRows][kDotLines];
      dot_lines(space.a + first_row * kStreamedStride, b, lines, depths, dots);
      for (int row = 0; row < kRows; ++row) {
        float* const sums = space.sums + (first_row + row) * stride + first;
        for (int i = 0; i < kDotLines; ++i) sums[i * part] = dots[row][i] + (depths.begin ? sums[i * part] : 0.0f);
      }
    });
  }
}

// Adds kSweepWords of depth, or what is left, to the sums of kRows rows.
template <int kRows, typename B>
void sweep(const float* a, const B b, Range columns, Range depths, float* sums, int stride) {
  using Words = typename B::Words;
  constexpr int kSweepDepth = kSweepWords * Words::kDepth;
  const auto add_panel = [&](int column, int count, int depth_count) MOE_INLINE_LAMBDA {
    RegisterTile<Words, kRows> tile;
    const auto* from = b.data + depths.begin * b.stride + column;
    for (int word = 0; word * Words::kDepth < depth_count; ++word, from += Words::kDepth * b.stride) {
      for (int depth = 0; depth < Words::kDepth; ++depth) {
        const char* const ahead = reinterpret_cast<const char*>(from + (kSweepDepth + depth) * b.stride);
        for (size_t byte = 0; byte < kPanelColumns * sizeof *from; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
      }
      tile.add(a + word, kStreamedStride, [&](int v) MOE_INLINE_LAMBDA {
        if (count <= v * kLanes) return Vec{};
        return Words::across(from + v * kLanes, b.stride, count - v * kLanes, depth_count - word * Words::kDepth);
      });
    }
    tile.write(sums + (column - columns.begin), stride, depths.begin == 0);
  };

  int column = columns.begin;
  if (depths.size() == kSweepDepth) {
    for (; column + kPanelColumns <= columns.end; column += kPanelColumns) add_panel(column, kWhole, kSweepDepth);
  }
  for (; column < columns.end; column += kPanelColumns) add_panel(column, columns.end - column, depths.size());
}

template <typename B>
void sweep_columns(const Block& block, const B& b, Range depths, Workspace& space) {
  constexpr int kSweepDepth = kSweepWords * B::Words::kDepth;
  const int stride = sums_stride(block);
  const float* a = space.a;
  for (int depth = depths.begin; depth < depths.end; depth += kSweepDepth, a += kSweepWords) {
    for_each_tile<kTileRows>(block.rows.size(), [&]<int kRows>(int row) {
      sweep<kRows>(a + row * kStreamedStride, b, block.columns, depths.part(depth, kSweepDepth),
                   space.sums + row * stride, stride);
    });
  }
}

template <typename A, typename B>
void multiply_streamed(const Block& block, const A& a, const B& b, Workspace& space) {
  constexpr int kDepth = kStreamedWords * A::Words::kDepth;
  const Range all_depths{0, block.product->depth};
  for (int depth = 0; depth < all_depths.end; depth += kDepth) {
    const Range depths = all_depths.part(depth, kDepth);
    pack<Order::kByLine>(a, block.rows, depths, space.a, kStreamedStride);
    if (!b.transposed) {
      dot_columns(block, b, depths, space);
    } else if constexpr (!B::kScaled) {
      sweep_columns(block, b, depths, space);
    }
  }
}

}  // namespace moe::inline MOE_CPU
