// A block of few rows, bound by reading `b`. Only `a` is packed; `b` goes from memory to registers in the order in
// which it lies: as dot products with a few of its lines at a time or, if it is transposed, as sweeps over the columns
// with a few depths at a time.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"

namespace moe::inline MOE_CPU {

inline constexpr int kMostStreamedRows = 16;
inline constexpr int kStreamedWords = 2048;  // of each row of `a` at a time
inline constexpr int kStreamedStride = kStreamedWords + kLanes;
static_assert(kMostStreamedRows * kStreamedStride <= kBlockRows * kChunkWords);

inline constexpr int kDotRows = kLanes == 16 ? 6 : 3;
inline constexpr int kDotLines = 4;
inline constexpr int kSweepDepth = 8;
inline constexpr int kDotAhead = 2048, kSweepAhead = 512;  // bytes between a load and its prefetch

// Up to these rows, reading `b` again for each tile was measured to cost less than packing it.
inline bool is_worth_streaming(const Product& product) {
  if (product.b.scales) return product.rows <= 6;
  return product.rows <= (kLanes < 16 ? kMostStreamedRows : product.b.transposed ? 6 : 10);
}

using Four = float __attribute__((vector_size(16)));

// The sums of the lanes of each of four vectors.
MOE_INLINE Four sum_lanes_of_four(const Vec (&v)[kDotLines]) {
  const Vec low = shuffle<zip_fours<0>>(v[0], v[1]) + shuffle<zip_fours<1>>(v[0], v[1]);
  const Vec high = shuffle<zip_fours<0>>(v[2], v[3]) + shuffle<zip_fours<1>>(v[2], v[3]);
  const Vec sums = fold<4>(shuffle<alternate_runs<2, 0>>(low, high) + shuffle<alternate_runs<2, 1>>(low, high));
  return load_bytes<Four>(&sums);
}

// The dot products of kRows rows of `a` with kDotLines lines of `b`, which share their scales.
template <int kRows, typename B>
MOE_INLINE void dot_lines(const float* a, const B& b, const int (&lines)[kDotLines], Range depths, Four (&out)[kRows]) {
  constexpr int kVectors = B::Reader::kVectors;
  Vec dots[kRows][kDotLines] = {};
  const auto add = [&](const typename B::Reader& reader, int64_t depth, int count) MOE_INLINE_LAMBDA {
    MOE_UNROLL
    for (int i = 0; i < kDotLines; ++i) {
      const auto* const from = b.data + lines[i] * b.stride + depth;
      prefetch(from, kDotAhead);
      Vec words[kVectors];
      reader.along(from, count, words);
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * B::kVectorDepth >= count) break;
        MOE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          dots[row][i] = B::Words::multiply_add(load(a + row * kStreamedStride + v * kLanes), words[v], dots[row][i]);
        }
      }
    }
    a += kVectors * kLanes;
  };

  for (int start = depths.begin; start < depths.end; start += B::kReaderSpan) {
    const auto reader = b.reader(lines[0], start);
    int64_t depth = start;
    const int64_t end = depths.part(start, B::kReaderSpan).end;
    for (; depth + B::kReadDepth <= end; depth += B::kReadDepth) add(reader, depth, kWhole);
    if (depth < end) add(reader, depth, end - depth);
  }
  MOE_UNROLL
  for (int row = 0; row < kRows; ++row) out[row] = sum_lanes_of_four(dots[row]);
}

// Each of the kDotLines lines comes from its own part of the columns, so that memory is read in that many long streams.
template <typename B>
void dot_columns(const Block& block, const B b, Range columns, Range depths, Workspace& space) {
  const int part = ceil_div(columns.size(), kDotLines), stride = sums_stride(block);
  for (int first = columns.begin; first < columns.begin + part; ++first) {
    int lines[kDotLines];
    for (int i = 0; i < kDotLines; ++i) lines[i] = std::min(first + i * part, columns.end - 1);
    for_each_tile<kDotRows>(block.rows.size(), [&]<int kRows>(int first_row) MOE_INLINE_LAMBDA {
      Four dots[kRows];
      dot_lines(space.a + first_row * kStreamedStride, b, lines, depths, dots);
      for (int row = 0; row < kRows; ++row) {
        float* const sums = space.sums + (first_row + row) * stride + (first - block.columns.begin);
        for (int i = 0; i < kDotLines; ++i) sums[i * part] = dots[row][i] + (depths.begin ? sums[i * part] : 0.0f);
      }
    });
  }
}

// Adds kSweepDepth of depth, or what is left, to the sums of kRows rows.
template <int kRows, typename B>
void sweep(const float* a, const B b, Range columns, Range depths, float* sums, int stride) {
  using Words = typename B::Words;
  constexpr int64_t kSize = sizeof *b.data;
  const auto add_panel = [&](int column, int count, int depth_count) MOE_INLINE_LAMBDA {
    // Near the end of the columns, what comes next is the start of the next sweep.
    const bool wraps = (columns.end - column) * kSize <= kSweepAhead;
    const int64_t ahead = kSweepAhead + (wraps ? (kSweepDepth * b.stride - columns.size()) * kSize : 0);
    RegisterTile<Words, kRows> tile;
    const auto* from = b.data + depths.begin * b.stride + column;
    for (int word = 0; word * Words::kDepth < depth_count; ++word, from += Words::kDepth * b.stride) {
      for (int depth = 0; depth < Words::kDepth; ++depth) {
        for (int byte = 0; byte < kPanelColumns * kSize; byte += kCacheLine)
          prefetch(from + depth * b.stride, ahead + byte);
      }
      tile.add(a + word, kStreamedStride, [&](int v) MOE_INLINE_LAMBDA {
        if (count <= v * kLanes) return Vec{};
        return Words::across(from + v * kLanes, b.stride, count - v * kLanes, depth_count - word * Words::kDepth);
      });
    }
    if (depths.begin > 0) tile.add_from(sums + (column - columns.begin), stride);
    tile.store_to(sums + (column - columns.begin), stride);
  };

  int column = columns.begin;
  if (depths.size() == kSweepDepth) {
    for (; column + kPanelColumns <= columns.end; column += kPanelColumns) add_panel(column, kWhole, kSweepDepth);
  }
  for (; column < columns.end; column += kPanelColumns) add_panel(column, columns.end - column, depths.size());
}

template <typename B>
void sweep_columns(const Block& block, const B& b, Range depths, Workspace& space) {
  const int stride = sums_stride(block);
  const float* a = space.a;
  for (int depth = depths.begin; depth < depths.end; depth += kSweepDepth, a += kSweepDepth / B::Words::kDepth) {
    for_each_tile<kTileRows>(block.rows.size(), [&]<int kRows>(int row) {
      sweep<kRows>(a + row * kStreamedStride, b, block.columns, depths.part(depth, kSweepDepth),
                   space.sums + row * stride, stride);
    });
  }
}

template <typename Words, typename T, typename B>
void multiply_streamed(const Block& block, const Operand<Words, T>& a, const B& b, Workspace& space) {
  constexpr int kDepth = kStreamedWords * Words::kDepth;
  const Range all_depths{0, block.product->depth};
  for (int depth = 0; depth < all_depths.end; depth += kDepth) {
    const Range depths = all_depths.part(depth, kDepth);
    pack<Order::kByLine>(a, block.rows, depths, space.a, kStreamedStride);
    if (!b.transposed) {
      for (int column = block.columns.begin; column < block.columns.end;) {
        const Range columns = block.columns.part(column, B::kReaderSpan - column % B::kReaderSpan);
        dot_columns(block, b, columns, depths, space);
        column = columns.end;
      }
    } else if constexpr (!B::kScaled) {
      sweep_columns(block, b, depths, space);
    }
  }
  write_out<T>(block, block.columns, space);
}

}  // namespace moe::inline MOE_CPU
