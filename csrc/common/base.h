// What every kernel shares: element types, limits, errors, and the form of an entry point.
#pragma once

#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>

#ifdef __CUDACC__
#define MOE_INLINE __host__ __device__ __forceinline__
#define MOE_UNROLL _Pragma("unroll")
#else
#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace moe {

inline constexpr int64_t kMaxExperts = 4096;
inline constexpr int64_t kMaxRows = (int64_t{1} << 30) - 1;  // also of slots; Hopper's ragged tensor maps set this
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;

enum class DType { kFloat32, kBFloat16, kFloat16 };

MOE_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <typename A, typename B>
MOE_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// Every index that comes from a caller's tensor passes through this before it is used.
MOE_INLINE constexpr bool in_range(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

// Floats whose type is known only at run time, such as routing weights. Null where the argument is absent.
struct AnyFloats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// Expert ids from a caller. Null where the argument is absent.
struct AnyIds {
  const void* data = nullptr;
  bool wide = false;  // int64, or else int32

  // -1 where the id is out of range.
  MOE_INLINE int at(int index, int num_experts) const {
    const int64_t id = wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
    return in_range(id, num_experts) ? int(id) : -1;
  }
};

template <typename... Parts>
[[noreturn]] [[gnu::cold]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// Uninitialised memory from torch's allocator, on the kernel's device, that lives until the entry point returns.
class Scratch {
 public:
  virtual void* bytes(int64_t count) = 0;

  template <typename T>
  T* array(int64_t count) {
    return static_cast<T*>(bytes(count * int64_t{sizeof(T)}));
  }

 protected:
  ~Scratch() = default;
};

// Where a kernel runs. The CPU targets are one source, compiled once for each.
struct Baseline {
  Scratch& scratch;
};
struct Avx2 {
  Scratch& scratch;
};
struct Avx512 : Avx2 {};  // a kernel with no entry point for it runs its AVX2 one
struct Cuda {
  Scratch& scratch;
  int device;
  void* stream;
};

// Declares a kernel's entry points. They take arguments that csrc/ops has checked, and accept empty ones.
#define MOE_DECLARE_KERNEL(Params)                 \
  void run(const Params& params, Baseline target); \
  void run(const Params& params, Avx2 target);     \
  void run(const Params& params, Cuda target)

// The same for a kernel that CMakeLists.txt also compiles for AVX-512.
#define MOE_DECLARE_WIDE_KERNEL(Params) \
  MOE_DECLARE_KERNEL(Params);           \
  void run(const Params& params, Avx512 target)

}  // namespace moe
