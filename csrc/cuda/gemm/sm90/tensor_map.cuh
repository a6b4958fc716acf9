// TMA's views of the operands. Values are 16-bit, and a box is 64 of them wide, in the 128-byte swizzle.
#pragma once

#include <cuda.h>

#include "cuda/gemm/scheduler.cuh"

namespace moe::gemm::sm90 {

inline constexpr int kBoxSide = 64, kLineBytes = 128;

// Of 16-byte chunk `chunk` of line `line` in a box.
MOE_DEVICE uint32_t swizzled(uint32_t line, uint32_t chunk) { return line * kLineBytes + (chunk ^ line % 8) * 16; }

// A map of rows in which each access says where the rows end, so that the hardware clips a box at its expert's last.
// It has kRaggedRows rows, and two more dimensions that slide them: one moves their end to any row of the matrix, and
// the other, by wrapping around 2^64, cancels the kRaggedRows that this adds.
inline constexpr int kRaggedRows = 1 << 30;
static_assert(kMaxRows < kRaggedRows);

void encode_rows(CUtensorMap& map, const void* data, int width, int64_t stride, int box_rows);

MOE_DEVICE int4 ragged_box(int column, int row, int end) {
  return {column, kRaggedRows - (end - row), end, kRaggedRows};
}

// Coordinates are (along the contiguous axis, along the other, expert, 0).
void encode_weights(CUtensorMap& map, const Weights& weights, int num_experts);

}  // namespace moe::gemm::sm90
