// Turns the e4m3 values of one block of weights into scaled words. The sides of such weights are multiples of 16.
#pragma once

#include <array>

#include "cpu/gemm/words.h"

namespace moe::inline MOE_CPU {

struct Float8 {
  uint8_t bits;
};

// `along` is Words::along for kVectors vectors in a row.
template <typename Words>
class Dequantizer;

// The bits are moved into those of halves, which keeps subnormals and divides by 256. The shift leaves a copy of the
// sign in the top exponent bit; adding one to the magnitude carries into that bit only for NaN, where it must be set.
template <>
class Dequantizer<FloatWords> {
 public:
  static constexpr int kVectors = 2;

  explicit Dequantizer(float scale) : scale_(splat(256 * scale)) {}

  MOE_INLINE void along(const Float8* from, int count, Vec (&to)[kVectors]) const {
    Halves bits = extend_signs(from, count) << 7;
    bits ^= (bits + 0x80) & 0x4000;
#if defined(__AVX512F__)
    to[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(bits)));
    to[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(bits), 1));
#elif defined(__AVX2__)
    to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(bits)));
    to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(bits), 1));
#else
    for (int v = 0; v < kVectors; ++v) to[v] = load(reinterpret_cast<const Float16*>(&bits) + v * kLanes);
#endif
    for (Vec& vector : to) vector *= scale_;
  }

  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

  static MOE_INLINE Halves extend_signs(const Float8* from, [[maybe_unused]] int count) {
#if defined(__AVX512F__)
    return Halves(_mm512_cvtepi8_epi16(count > 16 ? load_bytes<__m256i>(from)
                                                  : _mm256_zextsi128_si256(load_bytes<__m128i>(from))));
#elif defined(__AVX2__)
    return Halves(_mm256_cvtepi8_epi16(load_bytes<__m128i>(from)));
#else
    using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load_bytes<Bytes>(from), Halves);
#endif
  }

 private:
  Vec scale_;
};

#ifdef __AVX512BF16__
// Looks the 128 magnitudes up in a table of bf16 that fills four registers.
template <>
class Dequantizer<PairWords> {
 public:
  static constexpr int kVectors = 1;

  MOE_INLINE explicit Dequantizer(float scale) {
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* const values = kMagnitudes.data() + 2 * kLanes * i;
      table_[i] = __m512i(_mm512_cvtne2ps_pbh(scale * load(values + kLanes), scale * load(values)));
    }
  }

  MOE_INLINE void along(const Float8* from, int count, Vec (&to)[kVectors]) const {
    const __m512i bits = __m512i(Dequantizer<FloatWords>::extend_signs(from, count));
    const __m512i magnitudes = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(bits, _mm512_set1_epi16(64)),
                                                       _mm512_permutex2var_epi16(table_[0], bits, table_[1]),
                                                       _mm512_permutex2var_epi16(table_[2], bits, table_[3]));
    to[0] = Vec(BitsVec(magnitudes) ^ (BitsVec(bits) & 0x80008000));
  }

 private:
  alignas(64) static constexpr std::array<float, 128> kMagnitudes = [] {
    std::array<float, 128> values;
    for (int bits = 0; bits < 127; ++bits) values[bits] = (bits < 8 ? 2 * bits : (8 + bits % 8) << bits / 8) * 0x1p-10f;
    values[127] = __builtin_nanf("");
    return values;
  }();

  __m512i table_[4];
};
#endif

}  // namespace moe::inline MOE_CPU
