// One call of an operator: checks its arguments, allocates its outputs, and runs its kernels on the right device.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "common/base.h"
#include "ops/cpu_level.h"
#include "ops/text.h"

namespace moe {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

inline constexpr int64_t kAny = -1;  // in a Shape: any size

// The type of a tensor that Call::check_floats has accepted.
DType dtype_of(const Tensor& tensor);

// Of a tensor that is known to be contiguous. Call::read gives those of the arguments.
template <typename T = void>
T* pointer(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

template <typename T = void>
T* pointer(const OptionalTensor& tensor) {
  return tensor ? pointer<T>(*tensor) : nullptr;
}

inline AnyFloats any_floats(const Tensor& tensor) { return {tensor.data_ptr(), dtype_of(tensor)}; }

class Call {
 public:
  // `name` heads every error. `first` is the argument whose device the others must share.
  Call(const char* name, const char* first_name, const Tensor& first);

  bool on_cpu() const { return !cuda_; }

  template <typename... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) fail(name_, ": ", parts...);
  }

  void at_most(const char* what, int64_t value, int64_t limit) const {
    require(value <= limit, what, " must be at most ", limit, ", got ", value);
  }

  // Checks device, dtype and shape. `axes` spells the shape for the error, as in "[tokens, k]".
  void check(const char* name, const Tensor& tensor, std::initializer_list<ScalarType> dtypes, const char* axes,
             Shape shape) const;

  void check(const char* name, const OptionalTensor& tensor, std::initializer_list<ScalarType> dtypes, const char* axes,
             Shape shape) const {
    if (tensor) check(name, *tensor, dtypes, axes, shape);
  }
  void check_floats(const char* name, const auto& tensor, const char* axes, Shape shape) const {
    check(name, tensor, {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half}, axes, shape);
  }

  // An argument's elements, contiguous until the call ends. This may copy it, so make every check first.
  template <typename T = void>
  T* read(const Tensor& tensor) const {
    return pointer<T>(tensor.is_contiguous() ? tensor : copy(tensor));
  }
  template <typename T = void>
  T* read(const OptionalTensor& tensor) const {
    return tensor ? read<T>(*tensor) : nullptr;
  }
  AnyFloats read_floats(const Tensor& tensor) const { return {read(tensor), dtype_of(tensor)}; }
  AnyFloats read_floats(const OptionalTensor& tensor) const { return tensor ? read_floats(*tensor) : AnyFloats{}; }
  AnyIds read_ids(const Tensor& ids) const { return {read(ids), ids.scalar_type() == ScalarType::Long}; }

  // A contiguous and aligned copy, which lives until the call ends.
  Tensor copy(const Tensor& tensor) const;

  Tensor empty(Shape shape, ScalarType dtype) const;

  // An output that the caller may not want. It then has no elements, and its pointer is null.
  Tensor empty_if(bool wanted, Shape shape, ScalarType dtype) const {
    return wanted ? empty(shape, dtype) : empty({0}, dtype);
  }

  template <typename Params>
  void launch(const Params& params) const {
    TensorScratch scratch(*this);
#ifdef MOE_WITH_CUDA
    if (cuda_) {
      const CudaScope scope(device_);
      return run(params, Cuda{scratch, device_, scope.stream()});
    }
#endif
#ifdef MOE_WITH_AVX
    if (cpu_level() == CpuLevel::kAvx512) return run(params, Avx512{{scratch}});
    if (cpu_level() == CpuLevel::kAvx2) return run(params, Avx2{scratch});
#endif
    run(params, Baseline{scratch});
  }

 private:
  class TensorScratch final : public Scratch {
   public:
    explicit TensorScratch(const Call& call) : call_(call) {}
    void* bytes(int64_t count) override {
      if (call_.on_cpu() && count < kLeastTensorBytes)
        return small_.emplace_back(new Line[count / sizeof(Line) + 1]).get();
      return held_.emplace_back(call_.empty({count}, ScalarType::Byte)).data_ptr();
    }

   private:
    static constexpr int64_t kLeastTensorBytes = 64 << 10;  // making a tensor costs a microsecond
    struct alignas(64) Line {};

    const Call& call_;
    std::vector<Tensor> held_;
    std::vector<std::unique_ptr<Line[]>> small_;
  };

  // Makes a device current, and restores the previous one.
  class CudaScope {
   public:
    explicit CudaScope(int device);
    ~CudaScope();
    void* stream() const;

   private:
    int device_;
    torch::stable::accelerator::DeviceGuard guard_;
  };

  const char* name_;
  const char* first_name_;
  bool cuda_;
  int device_;
  mutable std::vector<Tensor> copies_;
};

}  // namespace moe

// Defines the operator `_function` with the given signature, and registers `function` for both devices.
#define MOE_OPERATOR(function, signature)                                                          \
  STABLE_TORCH_LIBRARY_FRAGMENT(moe_kernels, m) { m.def("_" #function signature); }                \
  STABLE_TORCH_LIBRARY_IMPL(moe_kernels, CPU, m) { m.impl("_" #function, TORCH_BOX(&function)); }  \
  STABLE_TORCH_LIBRARY_IMPL(moe_kernels, CUDA, m) { m.impl("_" #function, TORCH_BOX(&function)); } \
  static_assert(true)
