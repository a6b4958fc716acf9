// A block whose `b` is not transposed, and would be slow to pack. It is read where it lies instead, four words at a
// time, each four copied to every quarter of a vector. Four rows of `a` are stacked in one vector, a row to a quarter,
// so the lanes of a quarter hold four parts of one sum.
// Each sum runs through the depth in the same order, so its bits do not depend on the block that it falls in.
#pragma once

#include "cpu/gemm/block.h"
#include "cpu/gemm/pack.h"

namespace moe::inline MOE_CPU {

// The method needs 32 registers, and elements that need no converting.
template <typename Words, typename T>
inline constexpr bool kCanStack = kLanes == 16 && sizeof(T) * Words::kDepth == sizeof(float);

// Of each row of `a` at a time. Shorter sums keep fp32 accurate.
template <typename Words>
inline constexpr int kStackedWords = 512 * Words::kDepth;
template <typename Words>
inline constexpr int kMostStackedRows = kPackedWords / kStackedWords<Words> / kLanes * kLanes;

#ifdef __AVX512F__
inline constexpr int kStackRows = 4;
inline constexpr int kStackLines = 6;     // of `b` in a tile, which has up to four stacks
inline constexpr int kStackAhead = 4096;  // the fewest bytes between a load and its prefetch

// Writes kLanes words of one stack as four vectors, `stride` apart. Rows past the last repeat it.
template <typename A>
MOE_INLINE void pack_stack(const A& a, Range rows, int depth, int count, Vec* to, int stride) {
  Vec words[kStackRows];
  MOE_UNROLL
  for (int i = 0; i < kStackRows; ++i) {
    words[i] = A::Words::along(a.data + std::min(rows.begin + i, rows.end - 1) * a.stride + depth, count);
  }
  exchange<4, 1>(words);
  exchange<8, 2>(words);
  MOE_UNROLL
  for (int i = 0; i < kStackRows; ++i) to[i * stride] = words[i];
}

// Sets sums[line * sums_stride] to the products of kStacks stacks with that line, plus what it held unless `first`.
// Lane 4 i + s is row i of stack s. The bytes from `ahead` past each line on are fetched meanwhile, `rate` of them for
// each vector.
template <typename Words, int kStacks, typename T>
[[gnu::noinline]] void multiply_stacks(const Vec* a, const T* const (&lines)[kStackLines], int depth, int64_t ahead,
                                       int rate, Vec* sums, int sums_stride, bool first) {
  constexpr int kVectorDepth = kLanes * Words::kDepth;
  Vec dots[kStackLines][4] = {};
  const auto add = [&](const auto& line_at, int depth_left) MOE_INLINE_LAMBDA {
    MOE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter, a += kStacks) {
      if (quarter * kVectorDepth / 4 >= depth_left) break;
      MOE_UNROLL
      for (int line = 0; line < kStackLines; ++line) {
        if (line % 4 == quarter) prefetch_to_l2(lines[line], ahead);
        const Vec b = _mm512_broadcast_f32x4(load_bytes<Four>(static_cast<const Four*>(line_at(line)) + quarter));
        MOE_UNROLL
        for (int stack = 0; stack < kStacks; ++stack) {
          dots[line][stack] = Words::multiply_add(a[stack], b, dots[line][stack]);
        }
      }
    }
    ahead += rate;
  };

  Vec ends[kStackLines];
  const int64_t whole = depth / kVectorDepth * kVectorDepth;
  if (whole < depth) {
    for (int line = 0; line < kStackLines; ++line) ends[line] = Words::along(lines[line] + whole, depth - whole);
  }
  for (int64_t at = 0; at < whole; at += kVectorDepth) {
    add([&](int line) -> const void* { return lines[line] + at; }, kWhole);
  }
  if (whole < depth) add([&](int line) -> const void* { return ends + line; }, depth - whole);

  MOE_UNROLL
  for (int line = 0; line < kStackLines; ++line, sums += sums_stride) {
    *sums = sum_fours(dots[line]) + (first ? Vec{} : *sums);
  }
}

// Turns a tile's sums, a vector for each column, into rows of the output.
template <typename T, typename Out>
void write_out_stacks(const Product& product, int rows, Range columns, const Vec* sums, Out* out) {
  const T* const bias = bias_at<T>(product, columns.begin);
  const int64_t stride = product.columns;
  for_each_vector(columns.size(), [=](int64_t start, auto count) {
    Vec square[kLanes];
    MOE_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = i < count ? sums[start + i] : Vec{};
    transpose(square);
    MOE_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      const Vec sum = square[row % 4 * 4 + row / 4];
      if (row < rows) store(out + row * stride + start, bias ? sum + load(bias + start, count) : sum, count);
    }
  });
}

// Each of a tile's lines comes from its own part of the columns, so that memory is read in that many long streams.
template <typename Words, typename T>
void multiply_stacked(const Block& block, const Operand<Words, T>& a, const Operand<Words, T>& b, Workspace& space) {
  constexpr int kVectorDepth = kLanes * Words::kDepth;
  constexpr int kSpanDepth = kStackedWords<Words> * Words::kDepth;
  const Range all_depths{0, block.product->depth}, columns = block.columns;
  const int stacks = ceil_div(block.rows.size(), kStackRows), tiles = ceil_div(stacks, 4);
  const int part = ceil_div(columns.size(), kStackLines);
  const auto rows_of = [&](int stack, int count) {
    return block.rows.part(block.rows.begin + stack * kStackRows, count * kStackRows);
  };
  Vec *const packed = reinterpret_cast<Vec*>(space.a), *const all_sums = reinterpret_cast<Vec*>(space.sums);

  for (int start = 0; start < all_depths.end; start += kSpanDepth) {
    const Range span = all_depths.part(start, kSpanDepth);
    const int steps = 4 * ceil_div(span.size(), kVectorDepth), bytes = span.size() * sizeof(T);
    for_each_tile<4>(stacks, [&]<int kStacks>(int first) {
      for (int stack = 0; stack < kStacks; ++stack) {
        const Range rows = rows_of(first + stack, 1);
        Vec* to = packed + first * steps + stack;
        for (int depth = span.begin; depth < span.end; depth += kVectorDepth, to += 4 * kStacks) {
          pack_stack(a, rows, depth, span.end - depth, to, kStacks);
        }
      }
    });

    // The tiles share out the fetching of a later line.
    const int64_t ahead = ceil_div(kStackAhead, bytes) * b.stride * sizeof(T);
    const int rate = ceil_div(kCacheLine, tiles);
    for (int column = 0; column < part; ++column) {
      const T* lines[kStackLines];
      for (int i = 0; i < kStackLines; ++i) {
        lines[i] = b.at(std::min(columns.begin + column + i * part, columns.end - 1), span.begin);
      }
      int tile = 0;
      for_each_tile<4>(stacks, [&]<int kStacks>(int first) MOE_INLINE_LAMBDA {
        multiply_stacks<Words, kStacks>(packed + first * steps, lines, span.size(), ahead + tile * rate * steps / 4,
                                        rate, all_sums + tile * kStackLines * part + column, part, start == 0);
        ++tile;
      });
    }
  }
  const Vec* sums = all_sums;
  for_each_tile<4>(stacks, [&]<int kStacks>(int first) {
    const Range rows = rows_of(first, kStacks);
    with_out<T>(*block.product, rows.begin, columns.begin,
                [&](auto* out) { write_out_stacks<T>(*block.product, rows.size(), columns, sums, out); });
    sums += kStackLines * part;
  });
}
#endif

}  // namespace moe::inline MOE_CPU
