// The tensor cores' warp-wide instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/ptx/basic.cuh"

namespace moe::ptx {

MOE_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]^T. T = float stands for TF32.
template <typename T>
MOE_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MOE_MMA(shape, type)                                                 \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    MOE_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, half>) {
    MOE_MMA("m16n8k16", "f16");
  } else {
    MOE_MMA("m16n8k16", "bf16");
  }
#undef MOE_MMA
}

}  // namespace moe::ptx
