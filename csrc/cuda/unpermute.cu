#include "cuda/unpermute.cuh"

namespace moe {
namespace {

constexpr int kWarps = 4;

template <typename T, int N>
__global__ void __launch_bounds__(32 * kWarps) unpermute_kernel(const UnpermuteParams params) {
  ptx::await_previous_kernel();
  unpermute_share<T, N>(params, int64_t{blockIdx.x} * kWarps + warp_index());
}

}  // namespace

void run(const UnpermuteParams& params, Cuda target) {
  with_pack(params.dtype, aligned_16(params.rows, params.y, params.width * size_of(params.dtype)),
            [&]<typename T, int N> {
              const int64_t blocks = ceil_div(unpermute_warps<T, N>(params), kWarps);
              launch(target, unpermute_kernel<T, N>, blocks, 32 * kWarps, 0, params);
            });
}

}  // namespace moe
