#include "cuda/gemm/sm80/kernel.cuh"

namespace moe::gemm::sm80 {

template void run<nv_bfloat16, Precision::kTensor>(const Problem&, Tile, Cuda);

}  // namespace moe::gemm::sm80
