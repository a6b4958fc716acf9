// A block is the part of a product's output that one thread computes at a time. This has its limits, the thread's
// buffers, and the register tile that fills them.
#pragma once

#include "cpu/gemm/operand.h"

namespace moe::inline MOE_CPU {

inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // 24 of 32 registers hold sums, or 12 of 16
inline constexpr int kPanelColumns = kTileVectors * kLanes;
inline constexpr int kChunkWords = 128;  // a panel of this depth stays in L1, and short sums keep fp32 accurate

inline constexpr int kBlockRows = 288;
inline constexpr int kBlockSums = kBlockRows * 256;  // these and a chunk of `a` stay in L2

inline constexpr int kPackedWords = 96 << 10;
static_assert(kBlockRows * kChunkWords <= kPackedWords);

enum class Method { kStreamed, kStacked, kPacked };

struct Block {
  const Product* product;
  Range rows, columns;
  Method method;
  int chunk_words;              // of the packed method
  const Block* next = nullptr;  // what this thread will most likely compute after it
};

struct alignas(64) Workspace {
  float a[kPackedWords];
  float panel[kChunkWords * kPanelColumns];
  float sums[kBlockSums + kBlockRows * kLanes];
};

// Between rows of Workspace::sums: whole panels, and an odd number of vectors so that rows fall into different sets.
inline int sums_stride(const Block& block) {
  return ceil_div(block.columns.size(), kPanelColumns) * kPanelColumns + kLanes;
}

template <typename T>
T* out_at(const Product& product, int64_t row, int column) {
  return static_cast<T*>(product.out) + row * product.columns + column;
}

template <typename T>
const T* bias_at(const Product& product, int column) {
  return product.bias ? static_cast<const T*>(product.bias) + column : nullptr;
}

// Calls body(out), with the output from this row and column on, in its own type.
template <typename T, typename Body>
MOE_INLINE void with_out(const Product& product, int64_t row, int column, const Body& body) {
  product.float_out ? body(out_at<float>(product, row, column)) : body(out_at<T>(product, row, column));
}

// Adds the bias to some columns of the block's finished sums, and rounds them into the output.
template <typename T>
void write_out(const Block& block, Range columns, const Workspace& space) {
  const T* const bias = bias_at<T>(*block.product, columns.begin);
  const float* sums = space.sums + (columns.begin - block.columns.begin);
  with_out<T>(*block.product, block.rows.begin, columns.begin, [&](auto* out) {
    for (int row = 0; row < block.rows.size(); ++row, sums += sums_stride(block), out += block.product->columns) {
      for_each_vector(columns.size(), [=](int64_t i, auto count) {
        const Vec sum = load(sums + i, count);
        store(out + i, bias ? sum + load(bias + i, count) : sum, count);
      });
    }
  });
}

// Calls body.template operator()<count>(), for a count from 1 to kMost.
template <int kMost, typename Body>
MOE_INLINE void with_count(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

// Calls body.template operator()<size>(first) on parts of [0, rows), at most kMost long and as even as can be.
template <int kMost, typename Body>
MOE_INLINE void for_each_tile(int rows, const Body& body) {
  const int tiles = ceil_div(rows, kMost), size = rows / tiles, longer = rows % tiles;
  for (int tile = 0, first = 0; tile < tiles; first += size + (tile++ < longer)) {
    with_count<kMost>(size + (tile < longer),
                      [&]<int kRows>() MOE_INLINE_LAMBDA { body.template operator()<kRows>(first); });
  }
}

// Sums for kRows rows and one panel of columns, in registers.
template <typename Words, int kRows>
struct RegisterTile {
  // Adds the products of one word of each row of a chunk of `a` and one word of each column.
  MOE_INLINE void add(const float* a, const Vec (&b)[kTileVectors]) {
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec word = Vec(BitsVec{} + load_bytes<uint32_t>(a + row * kChunkWords));
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] = Words::multiply_add(word, b[v], sums[row][v]);
    }
  }

  template <typename T>
  MOE_INLINE void add_from(const T* from, int64_t stride) {
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row, from += stride) {
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] += load(from + v * kLanes);
    }
  }

  template <typename T>
  MOE_INLINE void store_to(T* to, int64_t stride) const {
    MOE_UNROLL
    for (int row = 0; row < kRows; ++row, to += stride) {
      MOE_UNROLL
      for (int v = 0; v < kTileVectors; v += 2) Words::store_two(to + v * kLanes, sums[row][v], sums[row][v + 1]);
    }
  }

  Vec sums[kRows][kTileVectors] = {};
};

}  // namespace moe::inline MOE_CPU
