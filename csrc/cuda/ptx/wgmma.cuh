// Hopper's warpgroup instructions.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/ptx/basic.cuh"

namespace moe::ptx {

template <int kCount>
MOE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
MOE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

MOE_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
MOE_DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler may not move a read or a write of `value` across this.
MOE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Operand names and constraints for 64 or 128 sums.
#define MOE_NAMES_4(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3"
#define MOE_NAMES_8(tens) MOE_NAMES_4(tens) ", %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7"
#define MOE_NAMES_10(tens) MOE_NAMES_8(tens) ", %" #tens "8, %" #tens "9, "
#define MOE_NAMES_30(a, b, c) MOE_NAMES_10(a) MOE_NAMES_10(b) MOE_NAMES_10(c)
#define MOE_NAMES_60 MOE_NAMES_30(, 1, 2) MOE_NAMES_30(3, 4, 5)
#define MOE_NAMES_64 MOE_NAMES_60 MOE_NAMES_4(6)
#define MOE_NAMES_128 MOE_NAMES_60 MOE_NAMES_30(6, 7, 8) MOE_NAMES_30(9, 10, 11) MOE_NAMES_8(12)
#define MOE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOE_SUMS_16(i) MOE_SUMS_4(i), MOE_SUMS_4(i + 4), MOE_SUMS_4(i + 8), MOE_SUMS_4(i + 12)
#define MOE_SUMS_64(i) MOE_SUMS_16(i), MOE_SUMS_16(i + 16), MOE_SUMS_16(i + 32), MOE_SUMS_16(i + 48)

#define MOE_WGMMA(type)                                                                          \
  if constexpr (kCount == 64) {                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" MOE_NAMES_64  \
                 "}, %64, %65, 1, 1, 1, %66, %67;"                                               \
                 : MOE_SUMS_64(0)                                                                \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));                \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" MOE_NAMES_128 \
                 "}, %128, %129, 1, 1, 1, %130, %131;"                                           \
                 : MOE_SUMS_64(0), MOE_SUMS_64(64)                                               \
                 : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}));                \
  }

// sums[64 x 2 kCount] += a[64 x 16] * b[2 kCount x 16]^T, for the descriptors of two tiles in shared memory.
template <typename T, bool kTransposeA, bool kTransposeB, int kCount>
MOE_DEVICE void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b) {
  static_assert(kCount == 64 || kCount == 128);
  if constexpr (std::is_same_v<T, half>) {
    MOE_WGMMA("f16")
  } else {
    MOE_WGMMA("bf16")
  }
}

}  // namespace moe::ptx
