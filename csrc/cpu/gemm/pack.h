// Copies a block of an operand into words, in the order that a kernel reads them. Whichever way the operand lies, the
// block is moved in squares of kLanes x kLanes words, which are turned in registers if the two orders differ.
#pragma once

#include "cpu/gemm/operand.h"
#include "cpu/transpose.h"

namespace moe::inline MOE_CPU {

enum class Order {
  kByLine,   // to[line * stride + word]
  kByDepth,  // to[word * stride + line]
};

// Moves one square, or as many along the depth as the source reads at once.
// `lines` and `depths` count what is left of the block from here on.
template <Order kOrder, bool kTransposed, typename Source>
MOE_INLINE void pack_square(const Source& source, int line, int depth, int lines, int depths, float* to, int stride) {
  using Words = typename Source::Words;
  constexpr int kSquares = Source::Reader::kVectors;
  const auto* const from = source.at(line, depth);
  const int64_t step = source.stride;
  const auto reader = source.reader(line, depth);
  Vec squares[kSquares][kLanes];
  MOE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    Vec words[kSquares] = {};
    if constexpr (kTransposed) {
      const int first = i * Words::kDepth;
      if (first < depths) words[0] = Words::across(from + first * step, step, lines, depths - first);
    } else if (i < lines) {
      reader.along(from + i * step, depths, words);
    }
    MOE_UNROLL
    for (int square = 0; square < kSquares; ++square) squares[square][i] = words[square];
  }
  MOE_UNROLL
  for (int square = 0; square < kSquares; ++square, to += kOrder == Order::kByLine ? kLanes : kLanes * stride) {
    if constexpr (kTransposed != (kOrder == Order::kByDepth)) transpose(squares[square]);
    MOE_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to + i * stride, squares[square][i]);
  }
}

// Two whole squares of bf16 into floats by depth. Turning them as pairs halves the shuffles.
MOE_INLINE void pack_widening(const BFloat16* from, int64_t step, float* to, int stride) {
  Vec pairs[kLanes];
  MOE_UNROLL
  for (int i = 0; i < kLanes; ++i) pairs[i] = load_bytes<Vec>(from + i * step);
  transpose(pairs);
  MOE_UNROLL
  for (int i = 0; i < kLanes; ++i, to += 2 * stride) {
    store(to, Vec(BitsVec(pairs[i]) << 16));
    store(to + stride, Vec(BitsVec(pairs[i]) & 0xffff0000));
  }
}

template <Order kOrder, bool kTransposed, typename Source>
[[gnu::noinline]] void pack_edge(const Source& source, int line, int depth, int lines, int depths, float* to,
                                 int stride) {
  pack_square<kOrder, kTransposed>(source, line, depth, lines, depths, to, stride);
}

template <Order kOrder, bool kTransposed, typename Source>
void pack_squares(const Source source, Range lines, Range depths, float* to, int stride) {
  const auto move = [&](int line, int depth) MOE_INLINE_LAMBDA {
    const int place = line - lines.begin, word = (depth - depths.begin) / Source::Words::kDepth;
    float* const square = to + (kOrder == Order::kByLine ? place * stride + word : word * stride + place);
    if (lines.end - line >= kLanes && depths.end - depth >= Source::kReadDepth) {
      pack_square<kOrder, kTransposed>(source, line, depth, kWhole, kWhole, square, stride);
    } else {
      pack_edge<kOrder, kTransposed>(source, line, depth, lines.end - line, depths.end - depth, square, stride);
    }
  };
  if constexpr (kTransposed) {
    for (int depth = depths.begin; depth < depths.end; depth += Source::kReadDepth) {
      for (int line = lines.begin; line < lines.end; line += kLanes) move(line, depth);
    }
  } else {
    for (int line = lines.begin; line < lines.end; line += kLanes) {
      int depth = depths.begin;
      if constexpr (std::is_same_v<Source, Operand<FloatWords, BFloat16>>) {
        for (; lines.end - line >= kLanes && depths.end - depth >= 2 * kLanes; depth += 2 * kLanes) {
          pack_widening(source.at(line, depth), source.stride,
                        to + (depth - depths.begin) * stride + (line - lines.begin), stride);
        }
      }
      for (; depth < depths.end; depth += Source::kReadDepth) move(line, depth);
    }
  }
}

template <typename Source>
void copy_lines(const Source source, Range lines, Range depths, float* to, int stride) {
  for (int line = lines.begin; line < lines.end; ++line, to += stride) {
    const auto* from = source.at(line, depths.begin);
    float* words = to;
    int left = depths.size();
    for (; left >= Source::kVectorDepth; left -= Source::kVectorDepth, from += Source::kVectorDepth, words += kLanes) {
      store(words, Source::Words::along(from, kWhole));
    }
    if (left > 0) store(words, Source::Words::along(from, left));
  }
}

// Writes whole vectors, and at most whole squares, with zeros past the block. A scaled operand's block starts on a
// square.
template <Order kOrder, typename Source>
void pack(const Source& source, Range lines, Range depths, float* to, int stride) {
  if constexpr (!Source::kScaled) {
    if (source.transposed) return pack_squares<kOrder, true>(source, lines, depths, to, stride);
  }
  if constexpr (kOrder == Order::kByLine) {
    copy_lines(source, lines, depths, to, stride);
  } else {
    pack_squares<kOrder, false>(source, lines, depths, to, stride);
  }
}

}  // namespace moe::inline MOE_CPU
