// Copies into and out of shared memory that sm_80 has: cp.async and ldmatrix. Shared addresses are 32-bit.
#pragma once

#include "cuda/ptx/basic.cuh"

namespace moe::ptx {

MOE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes. Where not `present` it writes zeros, and `from` is not read.
MOE_DEVICE void copy_async(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

MOE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
MOE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

MOE_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
MOE_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Loads 8 x 8 matrices of 16-bit values. Lane 8 m + i gives the address of line i of matrix m.
template <bool kTranspose>
MOE_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t from) {
#define MOE_LDMATRIX(modifier)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
               : "r"(from)                                                                    \
               : "memory")
  if constexpr (kTranspose) {
    MOE_LDMATRIX(".trans");
  } else {
    MOE_LDMATRIX("");
  }
#undef MOE_LDMATRIX
}

template <bool kTranspose>
MOE_DEVICE void load_matrices(uint32_t (&to)[2], uint32_t from) {
#define MOE_LDMATRIX(modifier)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(to[0]), "=r"(to[1])                                             \
               : "r"(from)                                                            \
               : "memory")
  if constexpr (kTranspose) {
    MOE_LDMATRIX(".trans");
  } else {
    MOE_LDMATRIX("");
  }
#undef MOE_LDMATRIX
}

}  // namespace moe::ptx
