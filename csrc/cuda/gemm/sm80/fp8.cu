#include "cuda/gemm/sm80/kernel.cuh"

namespace moe::gemm::sm80 {

template void run<nv_bfloat16, Precision::kFp8>(const Problem&, Tile, Cuda);
template void run<half, Precision::kFp8>(const Problem&, Tile, Cuda);
template void run<float, Precision::kFp8>(const Problem&, Tile, Cuda);

}  // namespace moe::gemm::sm80
