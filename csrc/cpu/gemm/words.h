// How the products see their operands: as vectors of 32-bit words. A word is one float or, where the processor
// multiplies bf16, two bf16 that are neighbours in depth. Words of both kinds travel in a Vec.
#pragma once

#include "cpu/vec.h"

namespace moe::inline MOE_CPU {

// The count of a load that is known to lie inside its operand.
inline constexpr int kWhole = 1 << 30;

// `along` loads kLanes words of one line. `across` loads one word of each of kLanes lines, from a transposed operand.
// Elements past `count`, and depths past `depths`, load as zero.
struct FloatWords {
  static constexpr int kDepth = 1;

  static MOE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return sum + a * b; }

  template <typename T>
  static MOE_INLINE Vec along(const T* from, int count) {
    return load(from, count);
  }

  template <typename T>
  static MOE_INLINE Vec across(const T* from, int64_t, int count, int) {
    return load(from, count);
  }

  template <typename T>
  static MOE_INLINE void across_two(const T* from, int64_t, Vec& first, Vec& second) {
    first = load(from), second = load(from + kLanes);
  }

  template <typename T>
  static MOE_INLINE void store_two(T* to, Vec first, Vec second) {
    store(to, first);
    store(to + kLanes, second);
  }
};

#ifdef __AVX512BF16__
// These instructions take subnormal bf16, which are below 1.2e-38, for zero.
struct PairWords {
  static constexpr int kDepth = 2;

  static MOE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

  static MOE_INLINE Vec along(const BFloat16* from, int count) {
    return count >= 2 * kLanes ? load_bytes<Vec>(from) : Vec(_mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }

  static MOE_INLINE Vec across(const BFloat16* from, int64_t stride, int count, int depths) {
    const auto shorts = [&](const BFloat16* at) MOE_INLINE_LAMBDA {
      return _mm512_castsi256_si512(count >= kLanes ? load_bytes<__m256i>(at)
                                                    : _mm256_maskz_loadu_epi16((1u << count) - 1, at));
    };
    return zip(shorts(from), depths > 1 ? shorts(from + stride) : __m512i{}, 0);
  }

  static MOE_INLINE void across_two(const BFloat16* from, int64_t stride, Vec& first, Vec& second) {
    const __m512i even = load_bytes<__m512i>(from), odd = load_bytes<__m512i>(from + stride);
    first = zip(even, odd, 0), second = zip(even, odd, kLanes);
  }

  static MOE_INLINE void store_two(float* to, Vec first, Vec second) { FloatWords::store_two(to, first, second); }
  static MOE_INLINE void store_two(BFloat16* to, Vec first, Vec second) {
    _mm512_storeu_si512(to, __m512i(_mm512_cvtne2ps_pbh(second, first)));
  }

 private:
  // Pairs up kLanes elements of each, from `start` on.
  static MOE_INLINE Vec zip(__m512i even, __m512i odd, int start) {
    const BitsVec lanes = BitsVec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + start;
    return Vec(_mm512_permutex2var_epi16(even, __m512i(lanes | (lanes + 32) << 16), odd));
  }
};
#endif

}  // namespace moe::inline MOE_CPU
