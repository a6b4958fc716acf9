#include "common/blas.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <string>

#ifdef MOE_WITH_AVX
#include <cpuid.h>
#endif

#include "ops/call.h"

namespace moe {
namespace {

bool has_a_faster_unit(DType dtype) {
#ifdef MOE_WITH_AVX
  static const bool amx_bf16 = [] {
    unsigned eax, ebx, ecx, edx;
    return cpu_level() == CpuLevel::kAvx512 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
  }();
  return dtype == DType::kBFloat16 && amx_bf16;
#else
  return dtype == DType::kFloat32;
#endif
}

Tensor view(DType dtype, const void* data, Shape sizes, Shape strides) {
  const ScalarType type = dtype == DType::kFloat32    ? ScalarType::Float
                          : dtype == DType::kBFloat16 ? ScalarType::BFloat16
                                                      : ScalarType::Half;
  return torch::stable::from_blob(const_cast<void*>(data), {sizes.begin(), sizes.size()},
                                  {strides.begin(), strides.size()},
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), type);
}

int64_t line_stride(const Matrix& matrix) { return matrix.transposed ? 1 : matrix.stride; }
int64_t depth_stride(const Matrix& matrix) { return matrix.transposed ? matrix.stride : 1; }

}  // namespace

bool blas_is_faster(DType dtype) {
  static const char* const setting = std::getenv("MOE_KERNELS_CPU_BLAS");
  static const std::string forced = setting ? setting : "";
  return forced == "1" || (forced != "0" && has_a_faster_unit(dtype));
}

void blas_multiply(DType dtype, const Product& product) {
  const auto& [a, b, rows, columns, depth, bias, out, float_out] = product;
  const Tensor left = view(dtype, a.data, {rows, depth}, {line_stride(a), depth_stride(a)});
  const Tensor right = view(dtype, b.data, {depth, columns}, {depth_stride(b), line_stride(b)});
  const Tensor result = view(dtype, out, {rows, columns}, {columns, 1});
  if (bias) {
    const Tensor addend = view(dtype, bias, {columns}, {1});
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(result.get(), addend.get(), left.get(), right.get(), 1, 1));
  } else {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(result.get(), left.get(), right.get()));
  }
}

}  // namespace moe
