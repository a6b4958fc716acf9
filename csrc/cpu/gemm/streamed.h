// A block of few rows, bound by reading `b`, which is not transposed. Only `a` is packed. `b` goes from memory to
// registers in the order in which it lies, into dot products with a few of its lines at a time.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"

namespace moe::inline MOE_CPU {

inline constexpr int kMostStreamedRows = 16;
inline constexpr int kStreamedWords = 2048;  // of each row of `a` at a time
inline constexpr int kStreamedStride = kStreamedWords + kLanes;
static_assert(kMostStreamedRows * kStreamedStride <= kPackedWords);

inline constexpr int kDotRows = kLanes == 16 ? 6 : 3;
inline constexpr int kDotLines = 4;
inline constexpr int kDotAhead = 2048;  // bytes between a load and its prefetch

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
  for (int row = 0; row < kRows; ++row) {
    const Vec sums = fold<4>(sum_fours(dots[row]));
    out[row] = load_bytes<Four>(&sums);
  }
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

template <typename Words, typename T, typename B>
void multiply_streamed(const Block& block, const Operand<Words, T>& a, const B& b, Workspace& space) {
  constexpr int kDepth = kStreamedWords * Words::kDepth;
  const Range all_depths{0, block.product->depth};
  for (int depth = 0; depth < all_depths.end; depth += kDepth) {
    const Range depths = all_depths.part(depth, kDepth);
    pack<Order::kByLine>(a, block.rows, depths, space.a, kStreamedStride);
    for (int column = block.columns.begin; column < block.columns.end;) {
      const Range columns = block.columns.part(column, B::kReaderSpan - column % B::kReaderSpan);
      dot_columns(block, b, columns, depths, space);
      column = columns.end;
    }
  }
  write_out<T>(block, block.columns, space);
}

}  // namespace moe::inline MOE_CPU
