// How the products see their operands: as vectors of 32-bit words. A word is one float or, where the processor
// multiplies bf16, two bf16 that are neighbours in depth. Words of both kinds travel in a Vec.
#pragma once

#include "common/grouped_gemm.h"
#include "common/product.h"
#include "cpu/vec.h"

namespace moe::inline MOE_CPU {

struct Float8 {
  uint8_t bits;
};

// The count of a load that is known to lie inside its operand.
inline constexpr int kWhole = 1 << 30;

// e4m3 moved into the bits of a half is 1/256 of its value, subnormals included. The shift leaves a copy of the sign in
// the half's top exponent bit; adding one to the magnitude carries into that bit only for NaN, where it must be set.
inline constexpr float kFloat8Factor = 256;

template <int kCount>
struct Shorts {
  typedef uint16_t Type __attribute__((vector_size(2 * kCount)));
};

template <int kCount>
MOE_INLINE void float8_to_halves(const Float8* from, Float16 (&to)[kCount]) {
  using Halves = typename Shorts<kCount>::Type;
  Halves bits;
#ifdef __AVX512F__
  if constexpr (kCount == 32) bits = Halves(_mm512_cvtepi8_epi16(load_bytes<__m256i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (kCount == 16) bits = Halves(_mm256_cvtepi8_epi16(load_bytes<__m128i>(from)));
  if constexpr (kCount == 8) bits = Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  for (int i = 0; i < kCount; ++i) bits[i] = int8_t(from[i].bits);
#endif
  bits <<= 7;
  bits ^= (bits + 0x80) & 0x4000;
  std::memcpy(to, &bits, sizeof bits);
}

// `along` loads kLanes words of one line. `across` loads one word of each of kLanes lines, from a transposed operand.
// Elements past `count`, and depths past `depths`, load as zero.
struct FloatWords {
  static constexpr int kDepth = 1;

  static MOE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return sum + a * b; }

  template <typename T>
  static MOE_INLINE Vec along(const T* from, int count, float) {
    return load(from, count);
  }

  // The sides of e4m3 weights are whole vectors.
  static MOE_INLINE Vec along(const Float8* from, int, float scale) {
    Float16 halves[kLanes];
    float8_to_halves(from, halves);
    return load(halves) * scale;
  }

  template <typename T>
  static MOE_INLINE Vec across(const T* from, int64_t, int count, int) {
    return load(from, count);
  }
};

#ifdef __AVX512BF16__
struct PairWords {
  static constexpr int kDepth = 2;

  static MOE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

  static MOE_INLINE Vec along(const BFloat16* from, int count, float) {
    return count >= 2 * kLanes ? load_bytes<Vec>(from) : Vec(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }

  static MOE_INLINE Vec along(const Float8* from, int count, float scale) {
    if (count < 2 * kLanes) return Vec(_mm512_cvtne2ps_pbh(Vec{}, FloatWords::along(from, count, scale)));
    Float16 halves[2 * kLanes];
    float8_to_halves(from, halves);
    return Vec(_mm512_cvtne2ps_pbh(load(halves + kLanes) * scale, load(halves) * scale));
  }

  static MOE_INLINE Vec across(const BFloat16* from, int64_t stride, int count, int depths) {
    const auto shorts = [&](const BFloat16* at) MOE_INLINE_LAMBDA {
      return _mm512_castsi256_si512(count >= kLanes ? load_bytes<__m256i>(at)
                                                    : _mm256_maskz_loadu_epi16((1u << count) - 1, at));
    };
    const BitsVec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Vec(_mm512_permutex2var_epi16(shorts(from), __m512i(lanes | (lanes + 32) << 16),
                                         depths > 1 ? shorts(from + stride) : __m512i{}));
  }
};
#endif

// A Matrix of Stored elements, read as Words.
template <typename WordsType, typename Stored>
struct Operand {
  using Words = WordsType;
  static constexpr bool kScaled = std::is_same_v<Stored, Float8>;
  static constexpr int kVectorDepth = kLanes * Words::kDepth;

  Operand(const Matrix& matrix, int depth)
      : data(static_cast<const Stored*>(matrix.data)),
        stride(matrix.stride),
        transposed(!kScaled && matrix.transposed),
        scales(matrix.scales),
        scales_stride(ceil_div(depth, kScaleBlock)) {}

  MOE_INLINE const Stored* at(int line, int depth) const {
    return transposed ? data + depth * stride + line : data + line * stride + depth;
  }

  MOE_INLINE float scale(int line, int depth) const {
    if constexpr (!kScaled) return 1;
    return kFloat8Factor * scales[unsigned(line) / kScaleBlock * scales_stride + unsigned(depth) / kScaleBlock];
  }

  const Stored* data;
  int64_t stride;
  bool transposed;
  const float* scales;
  int64_t scales_stride;
};

// A part of an axis.
struct Range {
  int begin, end;

  int size() const { return end - begin; }
  Range part(int start, int length) const { return {start, start + std::min(length, end - start)}; }
};

}  // namespace moe::inline MOE_CPU
