// Copies a block of an operand into words, in the order that a kernel reads them. Whichever way the operand lies, the
// block is moved in squares of kLanes x kLanes words, which are turned in registers if the two orders differ.
#pragma once

#include "cpu/gemm/operand.h"

namespace moe::inline MOE_CPU {

// Runs of kRun lanes, from a and b in turn: each one's even runs, or (kOdd) its odd ones.
template <int kRun, int kOdd>
constexpr int alternate_runs(int lane) {
  return (lane & kRun ? kLanes : 0) + (lane & ~kRun) + kOdd * kRun;
}

// Single lanes from a and b in turn, out of the low or (kHigh) the high half of each four.
template <int kHigh>
constexpr int zip_fours(int lane) {
  return (lane & 1) * kLanes + (lane & ~3) + (lane >> 1 & 1) + 2 * kHigh;
}

template <int kRun, auto kFirst = alternate_runs<kRun, 0>, auto kSecond = alternate_runs<kRun, 1>>
MOE_INLINE void exchange(Vec (&square)[kLanes]) {
  MOE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    const Vec a = square[i], b = square[i + kRun];
    square[i] = shuffle<kFirst>(a, b);
    square[i + kRun] = shuffle<kSecond>(a, b);
  }
}

// Zipping, which is one instruction at every level, stands in for alternating single lanes; the swap makes up for it.
MOE_INLINE void transpose(Vec (&square)[kLanes]) {
  exchange<1, zip_fours<0>, zip_fours<1>>(square);
  exchange<2>(square);
  MOE_UNROLL
  for (int i = 0; i < kLanes; i += 4) std::swap(square[i + 1], square[i + 2]);
  if constexpr (kLanes > 4) exchange<4 % kLanes>(square);
  if constexpr (kLanes > 8) exchange<8 % kLanes>(square);
}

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
      for (int depth = depths.begin; depth < depths.end; depth += Source::kReadDepth) move(line, depth);
    }
  }
}

// Writes whole squares, with zeros past the block. A scaled operand's block starts on a square.
template <Order kOrder, typename Source>
void pack(const Source& source, Range lines, Range depths, float* to, int stride) {
  if constexpr (!Source::kScaled) {
    if (source.transposed) return pack_squares<kOrder, true>(source, lines, depths, to, stride);
  }
  pack_squares<kOrder, false>(source, lines, depths, to, stride);
}

}  // namespace moe::inline MOE_CPU
