// Inline PTX that any kernel may need.
#pragma once

#include <cstdint>

#define MOE_DEVICE __device__ __forceinline__

namespace moe::ptx {

MOE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MOE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MOE_DEVICE float sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Programmatic dependent launch. A kernel may start before the previous one in its stream has ended, and must not touch
// global memory until this returns. It then lets the next kernel start in the same way.
MOE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace moe::ptx
