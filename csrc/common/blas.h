// Torch's BLAS, for the CPU kernels. csrc/ops/blas.cpp connects it.
#pragma once

#include "common/product.h"

namespace moe {

// Whether it reaches a unit of this processor that csrc/cpu/gemm does not: AMX for bf16, and off x86 whatever there is
// for fp32. MOE_KERNELS_CPU_BLAS, 1 or 0, overrides the answer for every dtype.
bool blas_is_faster(DType dtype);

// Runs on all threads. Neither operand may be e4m3, and `out` has their type.
void blas_multiply(DType dtype, const Product& product);

}  // namespace moe
