#include "ops/call.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <exception>
#include <string>

#ifdef MOE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "common/build.h"

#ifndef MOE_WITH_CUDA
#define MOE_CUDA_VERSION ""
#define MOE_CUDA_ARCHITECTURES ""
#endif

namespace moe {
namespace {

std::string dtype_name(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    default:
      std::string name = torch::headeronly::toString(dtype);
      std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
      return name;
  }
}

template <typename Range, typename Spell>
std::string join(const Range& items, const char* separator, Spell spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + spell(item);
  return text;
}

template <typename Sizes>
std::string shape_name(const Sizes& sizes) {
  return join(sizes, ", ", [](int64_t size) { return size == kAny ? "*" : std::to_string(size); }).insert(0, 1, '[') +
         "]";
}

constexpr int kMostAxes = 4;
constexpr int64_t kHugePage = 2 << 20;

// Faulting a large output in by small pages takes several times as long as writing it does.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  const intptr_t begin = reinterpret_cast<intptr_t>(tensor.data_ptr());
  const intptr_t first = ceil_div(begin, kHugePage) * kHugePage;
  const intptr_t last = (begin + tensor.numel() * tensor.element_size()) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

std::string device_name(bool cuda, int index) { return cuda ? "cuda:" + std::to_string(index) : "cpu"; }

}  // namespace

DType dtype_of(const Tensor& tensor) {
  const ScalarType dtype = tensor.scalar_type();
  return dtype == ScalarType::Float ? DType::kFloat32 : dtype == ScalarType::Half ? DType::kFloat16 : DType::kBFloat16;
}

Call::Call(const char* name, const char* first_name, const Tensor& first)
    : name_(name), first_name_(first_name), cuda_(first.is_cuda()), device_(first.get_device_index()) {
#ifndef MOE_WITH_CUDA
  require(!cuda_, first_name, " is on a CUDA device, but moe_kernels was built without CUDA. Put nvcc on the PATH and ",
          "reinstall it from source, with pip's --no-cache-dir");
#endif
}

void Call::check(const char* name, const Tensor& tensor, std::initializer_list<ScalarType> dtypes, const char* axes,
                 Shape shape) const {
  if (cuda_ ? !tensor.is_cuda() || tensor.get_device_index() != device_ : !tensor.is_cpu()) {
    fail(name_, ": ", name, " must be on the device of ", first_name_, ", ", device_name(cuda_, device_), ", got ",
         device_name(tensor.is_cuda(), tensor.get_device_index()));
  }
  if (std::ranges::find(dtypes, tensor.scalar_type()) == dtypes.end()) {
    fail(name_, ": ", name, " must have dtype ", join(dtypes, " or ", dtype_name), ", got ",
         dtype_name(tensor.scalar_type()));
  }
  const auto sizes = tensor.sizes();
  if (!std::ranges::equal(shape, sizes, [](int64_t wanted, int64_t got) { return wanted == kAny || wanted == got; })) {
    fail(name_, ": ", name, " must have shape ", axes, " = ", shape_name(shape), ", got ", shape_name(sizes));
  }
  int64_t bytes = 1;
  if (tensor.numel() > 0) TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  require(bytes > 0, name, " has no memory: its storage was freed, as FSDP does to a parameter outside its module");
}

Tensor Call::copy(const Tensor& tensor) const {
  return copies_.emplace_back(tensor.is_contiguous() ? torch::stable::clone(tensor)
                                                     : torch::stable::contiguous(tensor));
}

Tensor Call::empty(Shape shape, ScalarType dtype) const {
  at_most("the number of axes", shape.size(), kMostAxes);
  int64_t strides[kMostAxes], elements = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = elements;
    elements *= std::max<int64_t>(shape.begin()[axis], 1);
  }
  // This entry point goes to the allocator; torch::stable::empty would box its arguments and look up an operator first.
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.begin(), strides, int32_t(dtype),
                                                  cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                                                  device_, &handle));
  Tensor tensor(handle);
  if (!cuda_ && elements >= kHugePage / 2) prefer_huge_pages(tensor);
  return tensor;
}

#ifdef MOE_WITH_CUDA
// Torch's guard, unlike cudaSetDevice, keeps the caller's context and makes none on a device that is not in use.
Call::CudaScope::CudaScope(int device) : device_(device), guard_(device) {}

// A refused launch has been thrown, and torch must not report it again after its own next one.
Call::CudaScope::~CudaScope() {
  if (std::uncaught_exceptions()) cudaGetLastError();
}

void* Call::CudaScope::stream() const {
  // libtorch_cuda is not linked, but it is loaded wherever a CUDA tensor exists.
  static const auto current_stream = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (!current_stream) fail("moe_kernels: this torch has no libtorch_cuda.so");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(current_stream(device_, &stream));
  return stream;
}
#endif

BuildInfo build_info() { return {MOE_CUDA_VERSION, MOE_CUDA_ARCHITECTURES, name_of(cpu_level())}; }

}  // namespace moe
