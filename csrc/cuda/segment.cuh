// How the kernels that move rows divide one: a warp takes a segment, and each lane kPacks packs of it.
#pragma once

#include "cuda/launch.cuh"

namespace moe {

template <typename T, int N>
struct Segment {
  static constexpr int kPacks = 2;
  static constexpr int kColumns = 32 * kPacks * N;

  Pack<T, N> packs[kPacks] = {};

  static MOE_DEVICE int column(int segment, int pack) { return segment * kColumns + (pack * 32 + lane_index()) * N; }

  // Columns past the width stay zero.
  MOE_DEVICE void load(const void* matrix, int64_t row, int width, int segment) {
    MOE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int at = column(segment, i);
      if (at < width) packs[i] = Pack<T, N>::load(static_cast<const T*>(matrix) + row * width + at);
    }
  }

  MOE_DEVICE void store(void* matrix, int64_t row, int width, int segment) const {
    MOE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int at = column(segment, i);
      if (at < width) packs[i].store(static_cast<T*>(matrix) + row * width + at);
    }
  }
};

// fp32 sums over a segment.
template <typename T, int N>
struct SegmentSum {
  float values[Segment<T, N>::kPacks][N] = {};

  MOE_DEVICE void add(float weight, const Segment<T, N>& term) {
    MOE_UNROLL
    for (int i = 0; i < Segment<T, N>::kPacks; ++i) {
      MOE_UNROLL
      for (int j = 0; j < N; ++j) values[i][j] = fmaf(weight, term.packs[i][j], values[i][j]);
    }
  }

  MOE_DEVICE Segment<T, N> round() const {
    Segment<T, N> segment;
    MOE_UNROLL
    for (int i = 0; i < Segment<T, N>::kPacks; ++i) segment.packs[i] = Pack<T, N>::round(values[i]);
    return segment;
  }
};

// Calls body.template operator()<T, N>() with packs of 16 bytes where the rows allow them, else of one value.
template <typename Body>
void with_pack(DType dtype, bool aligned, Body body) {
  with_device_type(dtype, [&]<typename T> {
    if (aligned) return body.template operator()<T, 16 / sizeof(T)>();
    body.template operator()<T, 1>();
  });
}

}  // namespace moe
