#include "cuda/gemm/sm90/kernel.cuh"

namespace moe::gemm::sm90 {

template void run<half>(const Problem&, Tile, Cuda);

}  // namespace moe::gemm::sm90
