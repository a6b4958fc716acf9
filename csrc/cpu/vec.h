// Vectors of floats in the compiler's vector extensions, and their conversions from and to the stored types.
// Everything under csrc/cpu is compiled once a vector level, and so lives in the namespace moe::MOE_CPU.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
// GCC 12 warns of the undefined vectors that its own AVX-512 intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#if defined(__AVX512F__)
#define MOE_CPU avx512
#elif defined(__AVX2__)
#define MOE_CPU avx2
#else
#define MOE_CPU baseline
#endif

#include "common/base.h"

#define MOE_INLINE_LAMBDA __attribute__((always_inline))

namespace moe {

using Cpu = MOE_CPU_LEVEL;

inline namespace MOE_CPU {

inline constexpr int kLanes = std::is_same_v<Cpu, Avx512> ? 16 : std::is_same_v<Cpu, Avx2> ? 8 : 4;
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
#if defined(__AVX512F__)
  return BitsVec(_mm512_cvtepu16_epi32(load_bytes<__m256i>(from)));
#elif defined(__AVX2__)
  return BitsVec(_mm256_cvtepu16_epi32(load_bytes<__m128i>(from)));
#else
  return __builtin_convertvector(load_bytes<ShortVec>(from), BitsVec);
#endif
}

MOE_INLINE void store_shorts(void* to, BitsVec bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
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
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_bytes<__m256i>(from));
#elif defined(__F16C__)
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
#if defined(__AVX512F__)
  const __m256i halves = _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(to, &halves, sizeof halves);
#elif defined(__F16C__)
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

inline constexpr int kCacheLine = 64;

// The address may lie outside any tensor.
MOE_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead));
}

MOE_INLINE void prefetch_to_l2(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead), 0, 2);
}

// Writes to memory past the caches, where the level can. `to` is aligned to a vector, and the thread calls
// finish_streaming() before another may read it.
MOE_INLINE void stream(float* to, Vec value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, value);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, value);
#else
  store(to, value);
#endif
}

MOE_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// The value that storing as a T would leave.
template <typename T>
MOE_INLINE Vec rounded(Vec value) {
  T stored[kLanes];
  store(stored, value);
  return load(stored);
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

// Lane i of the result is lane kSource(i) of a followed by b.
template <auto kSource>
MOE_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) MOE_INLINE_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
    return __builtin_shuffle(a, b, IntVec{kSource(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int kHalf>
constexpr int other_half(int lane) {
  return lane ^ kHalf;
}

// Adds the upper half of the lanes to the lower, until kLeft are left.
template <int kLeft, int kHalf = kLanes / 2>
MOE_INLINE Vec fold(Vec value) {
  if constexpr (kHalf < kLeft) {
    return value;
  } else {
    return fold<kLeft, kHalf / 2>(value + shuffle<other_half<kHalf>>(value, value));
  }
}

MOE_INLINE float sum_lanes(Vec value) { return fold<1>(value)[0]; }

MOE_INLINE float read(AnyFloats floats, int64_t index) {
  return with_type(floats.dtype, [&]<typename T> { return load(static_cast<const T*>(floats.data) + index, 1)[0]; });
}

MOE_INLINE void write(AnyFloats floats, int64_t index, float value) {
  with_type(floats.dtype, [&]<typename T> { store(static_cast<T*>(floats.data) + index, splat(value), 1); });
}

}  // namespace MOE_CPU
}  // namespace moe
