// The stored types on the device, packs of them, and warp-wide helpers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/math.h"
#include "cuda/ptx/basic.cuh"

namespace moe {

inline constexpr unsigned kAllLanes = 0xffffffff;

// Calls body.template operator()<T>() with the stored type of `dtype`.
template <typename Body>
auto with_device_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body.template operator()<float>();
  if (dtype == DType::kBFloat16) return body.template operator()<nv_bfloat16>();
  return body.template operator()<half>();
}

template <>
struct Math<float> {
  static MOE_DEVICE float splat(float value) { return value; }
  static MOE_DEVICE float reciprocal(float x) { return ptx::reciprocal(x); }
  static MOE_DEVICE float exp(float x) { return ptx::exp2(x * 1.44269504f); }
  static MOE_DEVICE float erf(float x) { return erff(x); }
};

// Two floats rounded to a 16-bit type, the first in the low half.
template <typename T>
MOE_DEVICE uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, half>) {
    const half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
MOE_DEVICE float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
  }
}

// N values that move in as few accesses as their size allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  static MOE_DEVICE Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  MOE_DEVICE void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  static MOE_DEVICE Pack round(const float (&values)[N]) {
    Pack pack;
    MOE_UNROLL
    for (int i = 0; i < N; i += 1 + kPaired) {
      if constexpr (kPaired) {
        pack.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
      } else {
        pack.words[i] = T(values[i]);
      }
    }
    return pack;
  }

  MOE_DEVICE float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return float(words[i]);
    }
  }
};

MOE_DEVICE float read(AnyFloats floats, int64_t index) {
  if (floats.dtype == DType::kFloat32) return static_cast<const float*>(floats.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(floats.data)[index];
  return floats.dtype == DType::kBFloat16 ? unpack_pair<nv_bfloat16>(bits).x : unpack_pair<half>(bits).x;
}

MOE_DEVICE void write(AnyFloats floats, int64_t index, float value) {
  if (floats.dtype == DType::kFloat32) {
    static_cast<float*>(floats.data)[index] = value;
  } else {
    static_cast<uint16_t*>(floats.data)[index] =
        floats.dtype == DType::kBFloat16 ? pack_pair<nv_bfloat16>(value, 0) : pack_pair<half>(value, 0);
  }
}

MOE_DEVICE int lane_index() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows it to be uniform.
MOE_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// The sum over each group of kWidth neighbouring lanes, in all of them.
template <int kWidth = 32>
MOE_DEVICE float sum_across_lanes(float value) {
  MOE_UNROLL
  for (int distance = kWidth / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

}  // namespace moe
