#include "cuda/gemm/sm90/tensor_map.cuh"

#include <cudaTypedefs.h>

namespace moe::gemm::sm90 {
namespace {

// Looked up at run time, so that the library loads on a machine with no driver.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
  if (!function) fail("moe_kernels: this CUDA driver has no ", name);
  return reinterpret_cast<Function>(function);
}

// The driver needs a context, which a new thread, such as autograd's, lacks until its first launch.
void ensure_context() {
  static const auto current_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  if (current_context(&context) == CUDA_SUCCESS && context) return;
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaSetDevice(device));
}

void encode(CUtensorMap& map, const void* data, const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
            cuuint32_t box_rows) {
  static const auto encoder = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  ensure_context();
  const cuuint32_t box[] = {kBoxSide, box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  const CUresult status = encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes, strides, box,
                                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA driver error ", status, " from cuTensorMapEncodeTiled");
}

}  // namespace

void encode_rows(CUtensorMap& map, const void* data, int width, int64_t stride, int box_rows) {
  constexpr cuuint64_t kSlides = 0x7fff0000;
  const cuuint64_t bytes = 2 * stride;
  encode(map, data, {cuuint64_t(width), kRaggedRows, kSlides, kSlides}, {bytes, bytes, (cuuint64_t{1} << 35) - bytes},
         box_rows);
}

void encode_weights(CUtensorMap& map, const Weights& weights, int num_experts) {
  const cuuint64_t inner = weights.transposed ? weights.outputs : weights.inputs;
  const cuuint64_t outer = weights.transposed ? weights.inputs : weights.outputs;
  const cuuint64_t bytes = 2 * weights.stride, expert_bytes = 2 * weights.expert_stride;
  encode(map, weights.data, {inner, outer, cuuint64_t(num_experts), 1}, {bytes, expert_bytes, expert_bytes}, kBoxSide);
}

}  // namespace moe::gemm::sm90
