// Launching a kernel on a target's stream.
#pragma once

#include <cuda_runtime.h>

#include "cuda/scalar.cuh"

namespace moe {

struct DeviceInfo {
  int multiprocessors;
  int max_shared_bytes;  // of one block
  bool hopper;           // an sm_90 card, and the build has code for it
};

const DeviceInfo& device_info(int device);

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail("CUDA error: ", cudaGetErrorString(status));
}

// Only ever raises the kernel's limit on the current device, since another thread may be about to launch it.
void allow_shared_bytes(const void* kernel, int device, int bytes);

// Whether all of these are multiples of 16 bytes. A null pointer is.
template <typename... Values>
bool aligned_16(Values... addresses_or_bytes) {
  return ((uint64_t(addresses_or_bytes) % 16 == 0) && ...);
}

// Every kernel must call ptx::await_previous_kernel() before it touches global memory. An empty grid launches nothing.
// The blocks of a cooperative launch are all resident at once, and so may wait for one another.
template <typename Params>
void launch(Cuda target, void (*kernel)(Params), dim3 grid, int threads, int shared_bytes, const Params& params,
            bool cooperative = false) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  // Static shared memory counts toward the 48 KB that need no request.
  if (shared_bytes > 32 << 10) allow_shared_bytes(reinterpret_cast<const void*>(kernel), target.device, shared_bytes);
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchAttribute together = {.id = cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  const cudaLaunchConfig_t config = {.gridDim = grid,
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = size_t(shared_bytes),
                                     .stream = static_cast<cudaStream_t>(target.stream),
                                     .attrs = cooperative ? &together : &overlap,
                                     .numAttrs = cooperative || device_info(target.device).hopper ? 1u : 0u};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params));
}

}  // namespace moe
