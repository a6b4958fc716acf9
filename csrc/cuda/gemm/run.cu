#include "cuda/gemm/sm80/launch.cuh"
#include "cuda/gemm/sm90/launch.cuh"

namespace moe::gemm {

void run(const Problem& problem, const GemmOptions& options, Cuda target) {
  const Tile tile = choose_tile(problem, options, device_info(target.device));
  with_device_type(problem.dtype, [&]<typename T> {
#ifdef MOE_WITH_HOPPER
    if constexpr (sizeof(T) == 2) {
      if (shape_of(tile).hopper) return sm90::run<T>(problem, tile, target);
    }
#endif
    using sm80::Precision;
    const Precision precision = sm80::precision_of(problem, options);
    if (precision == Precision::kFp8) return sm80::run<T, Precision::kFp8>(problem, tile, target);
    if constexpr (sizeof(T) == 4) {
      if (precision == Precision::kExact) return sm80::run<T, Precision::kExact>(problem, tile, target);
    }
    sm80::run<T, Precision::kTensor>(problem, tile, target);
  });
}

}  // namespace moe::gemm
