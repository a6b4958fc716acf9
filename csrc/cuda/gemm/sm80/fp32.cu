#include "cuda/gemm/sm80/kernel.cuh"

namespace moe::gemm::sm80 {

template void run<float, Precision::kTensor>(const Problem&, Tile, Cuda);
template void run<float, Precision::kExact>(const Problem&, Tile, Cuda);

}  // namespace moe::gemm::sm80
