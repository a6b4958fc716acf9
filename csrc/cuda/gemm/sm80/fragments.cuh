// A warp's operands for one slice of a stage's depth: how they are read from shared memory, and multiplied.
// Whichever unit multiplies, the sums have the layout of an mma: in each 16 x 8 block, lane 4 g + q holds columns 2 q
// and 2 q + 1 of rows g and g + 8.
#pragma once

#include "cuda/gemm/sm80/config.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::gemm::sm80 {

// What the results of widen_fp8 must be multiplied by.
template <typename T>
inline constexpr float kWidenedFp8Scale = std::is_same_v<T, nv_bfloat16> ? 1 : 256;

// Two e4m3 values as a pair of T, exactly, by moving their bits under the wider exponent.
template <typename T>
MOE_DEVICE uint32_t widen_fp8(uint32_t two_bytes) {
  const uint32_t spread = __byte_perm(two_bytes, 0, 0x1404), signs = spread & 0x80008000;
  // e4m3's NaN arrives as 480, the only value past 448. It alone overflows in the product, and infinity * 0 restores
  // it.
  const auto restore_nan = [](auto pair, auto large, auto zero) {
    pair = __hfma2(__hmul2(pair, large), zero, pair);
    return reinterpret_cast<const uint32_t&>(pair);
  };
  if constexpr (std::is_same_v<T, half>) {
    const uint32_t bits = signs | (spread >> 1 & 0x3f803f80);
    return restore_nan(reinterpret_cast<const half2&>(bits), __float2half2_rn(36000), __float2half2_rn(0));
  } else {
    const uint32_t bits = signs | (spread >> 4 & 0x07f007f0);
    const nv_bfloat162 pair = __hmul2(reinterpret_cast<const nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p120f));
    return restore_nan(pair, __float2bfloat162_rn(7.3e35f), __float2bfloat162_rn(0));
  }
}

template <typename Value>
MOE_DEVICE Value shared_value(const char* at) {
  return *reinterpret_cast<const Value*>(at);
}

template <typename C>
struct TensorFragments {
  using T = typename C::T;
  static constexpr int kDepth = 32 / sizeof(T);
  static constexpr int kBlocksAtOnce = std::min(2, C::kBlocksAcross);

  uint32_t a[C::kBlocksDown][4];
  uint32_t b[C::kBlocksAcross / kBlocksAtOnce][2 * kBlocksAtOnce];

  // Each register is a matrix of 8 rows or columns by half the depth. For `a` the rows advance first, else the depth.
  template <typename Shared, bool kIsA, int kCount>
  static MOE_DEVICE void load_matrices(uint32_t (&to)[kCount], const char* tile, int place, int depth) {
    using Element = typename Shared::Element;
    const uint32_t lane = lane_index();
    const auto place_of = [&](uint32_t matrix) { return place + 8 * (kIsA ? matrix % 2 : matrix / 2); };
    const auto depth_of = [&](uint32_t matrix) { return depth + kDepth / 2 * (kIsA ? matrix / 2 : matrix % 2); };

    if constexpr (sizeof(Element) == 1) {
      MOE_UNROLL
      for (int m = 0; m < kCount; ++m) {
        const uint32_t at = Shared::offset(place_of(m) + lane / 4, depth_of(m) + lane % 4 * 2);
        to[m] = widen_fp8<T>(shared_value<uint16_t>(tile + at));
      }
    } else if constexpr (sizeof(Element) == 4 && !Shared::kAlongDepth) {  // ldmatrix cannot transpose these
      MOE_UNROLL
      for (int m = 0; m < kCount; ++m) {
        to[m] = shared_value<uint32_t>(tile + Shared::offset(depth_of(m) + lane % 4, place_of(m) + lane / 4));
      }
    } else {
      const uint32_t m = lane / 8 % kCount;
      const uint32_t at = Shared::kAlongDepth ? Shared::offset(place_of(m) + lane % 8, depth_of(m))
                                              : Shared::offset(depth_of(m) + lane % 8, place_of(m));
      ptx::load_matrices<!Shared::kAlongDepth>(to, ptx::shared_address(tile) + at);
    }
    if constexpr (sizeof(Element) == 4) {
      MOE_UNROLL
      for (int m = 0; m < kCount; ++m) to[m] = ptx::round_to_tf32(to[m]);
    }
  }

  MOE_DEVICE void load(const char* stage, int depth) {
    MOE_UNROLL
    for (int i = 0; i < C::kBlocksDown; ++i) {
      load_matrices<typename C::A, true>(a[i], stage, C::warp_row() + 16 * i, depth);
    }
    MOE_UNROLL
    for (int j = 0; j < C::kBlocksAcross; j += kBlocksAtOnce) {
      load_matrices<typename C::B, false>(b[j / kBlocksAtOnce], stage + C::A::kBytes, C::warp_column() + 8 * j, depth);
    }
  }

  MOE_DEVICE void multiply(typename C::Sums& sums) const {
    MOE_UNROLL
    for (int j = 0; j < C::kBlocksAcross; ++j) {
      const uint32_t* pair = b[j / kBlocksAtOnce] + j % kBlocksAtOnce * 2;
      MOE_UNROLL
      for (int i = 0; i < C::kBlocksDown; ++i) ptx::mma<T>(sums[i][j], a[i], pair[0], pair[1]);
    }
  }
};

template <typename C>
struct ExactFragments {
  static constexpr int kDepth = 4;

  float a[C::kBlocksDown][2][kDepth], b[C::kBlocksAcross][2][kDepth];

  template <typename Shared>
  static MOE_DEVICE void load_line(float (&to)[kDepth], const char* tile, int place, int depth) {
    if constexpr (sizeof(typename Shared::Element) == 1) {
      const uint32_t bytes = shared_value<uint32_t>(tile + Shared::offset(place, depth));
      const float2 low = unpack_pair<half>(widen_fp8<half>(bytes)),
                   high = unpack_pair<half>(widen_fp8<half>(bytes >> 16));
      to[0] = low.x, to[1] = low.y, to[2] = high.x, to[3] = high.y;
    } else if constexpr (Shared::kAlongDepth) {
      const float4 four = shared_value<float4>(tile + Shared::offset(place, depth));
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else {
      MOE_UNROLL
      for (int i = 0; i < kDepth; ++i) to[i] = shared_value<float>(tile + Shared::offset(depth + i, place));
    }
  }

  MOE_DEVICE void load(const char* stage, int depth) {
    const int row = C::warp_row() + lane_index() / 4, column = C::warp_column() + lane_index() % 4 * 2;
    MOE_UNROLL
    for (int i = 0; i < 2 * C::kBlocksDown; ++i) load_line<typename C::A>(a[i / 2][i % 2], stage, row + 8 * i, depth);
    MOE_UNROLL
    for (int j = 0; j < 2 * C::kBlocksAcross; ++j) {
      load_line<typename C::B>(b[j / 2][j % 2], stage + C::A::kBytes, column + j / 2 * 8 + j % 2, depth);
    }
  }

  // A slice is summed apart. One long chain would have twice the error of a BLAS's matrix-vector product.
  MOE_DEVICE void multiply(typename C::Sums& sums) const {
    C::each_sum([&](int i, int j, int k) {
      float slice = a[i][k / 2][0] * b[j][k % 2][0];
      MOE_UNROLL
      for (int depth = 1; depth < kDepth; ++depth) slice = fmaf(a[i][k / 2][depth], b[j][k % 2][depth], slice);
      sums[i][j][k] += slice;
    });
  }
};

template <typename C>
using Fragments = std::conditional_t<C::kTensorCores, TensorFragments<C>, ExactFragments<C>>;

}  // namespace moe::gemm::sm80
