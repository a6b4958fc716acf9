// Vectors of floats in the compiler's vector extensions, and their conversions from and to the stored types.
// Everything under csrc/cpu is compiled once a vector level, and so lives in the namespace moe::MOE_CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#define MOE_CPU avx2
#else
#define MOE_CPU baseline
#endif

#include "common/base.h"
#include "common/math.h"

namespace moe {

using Cpu = MOE_CPU_LEVEL;

inline namespace MOE_CPU {

inline constexpr int kLanes = std::is_same_v<Cpu, Avx2> ? 8 : 4;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls body.template operator()<T>() with the stored type of `dtype`.
template <typename Body>
MOE_INLINE auto with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  return body.template operator()<Float16>();
}

MOE_INLINE Vec splat(float value) { return value - Vec{}; }

template <typename V>
MOE_INLINE V load_bytes(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

MOE_INLINE BitsVec load_shorts(const void* from) {
#ifdef __AVX2__
  return BitsVec(_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)));
#else
  return __builtin_convertvector(load_bytes<ShortVec>(from), BitsVec);
#endif
}

MOE_INLINE void store_shorts(void* to, BitsVec bits) {
#ifdef __AVX2__
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1));
#else
  const ShortVec shorts = __builtin_convertvector(bits, ShortVec);
#endif
  std::memcpy(to, &shorts, sizeof shorts);
}

MOE_INLINE Vec load(const float* from) { return load_bytes<Vec>(from); }
MOE_INLINE Vec load(const BFloat16* from) { return Vec(load_shorts(from) << 16); }
MOE_INLINE Vec load(const Float16* from) {
#ifdef __F16C__
  return _mm256_cvtph_ps(load_bytes<__m128i>(from));
#else
  const BitsVec bits = load_shorts(from), magnitude = bits & 0x7fff;
  const BitsVec normal = (magnitude << 13) + (magnitude >= 0x7c00 ? BitsVec{} + (224 << 23) : BitsVec{} + (112 << 23));
  const Vec subnormal = __builtin_convertvector(IntVec(magnitude), Vec) * 0x1p-24f;
  return Vec((magnitude < 0x400 ? BitsVec(subnormal) : normal) | (bits & 0x8000) << 16);
#endif
}

// Stores round to nearest, ties to even.
MOE_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
MOE_INLINE void store(BFloat16* to, Vec value) {
  const BitsVec bits = BitsVec(value);
  store_shorts(to, value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : BitsVec{} + 0x7fc0);
}
MOE_INLINE void store(Float16* to, Vec value) {
#ifdef __F16C__
  const __m128i halves = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
#else
  // Adding 0.5 leaves a subnormal half, rounded, in the low bits of the sum.
  const BitsVec magnitude = BitsVec(value) & 0x7fffffff;
  BitsVec half = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  half = Vec(magnitude) < 0x1p-14f ? BitsVec(Vec(magnitude) + 0.5f) - (126 << 23) : half;
  half = Vec(magnitude) >= 0x1p16f ? BitsVec{} + 0x7c00 : half;
  store_shorts(to, (value == value ? half : BitsVec{} + 0x7e00) | (BitsVec(value) >> 16 & 0x8000));
#endif
}

// The first `count` lanes only; the others load as zero.
template <typename T>
MOE_INLINE Vec load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load(padded);
}

template <typename T>
MOE_INLINE void store(T* to, Vec value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  T padded[kLanes];
  store(padded, value);
  std::copy_n(padded, count, to);
}

// Calls body(start, count) for each vector of a row; `count` is a constant in all but the last.
template <typename Body>
MOE_INLINE void for_each_vector(int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= width; start += kLanes) body(start, std::integral_constant<int64_t, kLanes>{});
  if (start < width) body(start, width - start);
}

MOE_INLINE float sum_lanes(Vec value) {
  MOE_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) value[lane] += value[lane + half];
  }
  return value[0];
}

MOE_INLINE float read(AnyFloats floats, int64_t index) {
  return with_type(floats.dtype, [&]<typename T> { return load(static_cast<const T*>(floats.data) + index, 1)[0]; });
}

MOE_INLINE void write(AnyFloats floats, int64_t index, float value) {
  with_type(floats.dtype, [&]<typename T> { store(static_cast<T*>(floats.data) + index, splat(value), 1); });
}

}  // namespace MOE_CPU

template <>
struct Math<Vec> {
  static MOE_INLINE Vec splat(float value) { return moe::splat(value); }
  static MOE_INLINE Vec reciprocal(Vec x) { return 1.0f / x; }

  // e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. Zero below 2^-126, infinite from 2^127.5.
  static MOE_INLINE Vec exp(Vec x) {
    const Vec bounded = x > 89.0f ? splat(89.0f) : x;
    const Vec shifted = bounded * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = splat(1.0f / 5040);
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return x < -87.3365f ? Vec{} : series * Vec((BitsVec(shifted) + 127) << 23);
  }

  // Abramowitz and Stegun 7.1.26, within 1.5e-7.
  static MOE_INLINE Vec erf(Vec x) {
    const Vec t = 1.0f / (1.0f + 0.3275911f * (x < 0 ? -x : x));
    Vec series = splat(1.061405429f);
    for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = series * t + term;
    const Vec magnitude = 1.0f - series * t * exp(-x * x);
    return x < 0 ? -magnitude : magnitude;
  }
};

}  // namespace moe
