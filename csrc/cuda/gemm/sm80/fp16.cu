#include "cuda/gemm/sm80/kernel.cuh"

namespace moe::gemm::sm80 {

template void run<half, Precision::kTensor>(const Problem&, Tile, Cuda);

}  // namespace moe::gemm::sm80
