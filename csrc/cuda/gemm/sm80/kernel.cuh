// One block a tile. The grid has room for any offsets, and the blocks past the last tile leave at once.
#pragma once

#include "cuda/gemm/sm80/epilogue.cuh"
#include "cuda/gemm/sm80/launch.cuh"
#include "cuda/gemm/sm80/mainloop.cuh"

namespace moe::gemm::sm80 {

struct Params {
  Problem problem;
  bool aligned;
};

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) mma_gemm_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char shared[];
  __shared__ Work found;
  const Problem& problem = params.problem;
  if (!problem.follows_own_launch) ptx::await_previous_kernel();

  if (warp_index() == 0) {
    const Work work = typename C::Tiles(problem).find(blockIdx.x);
    if (lane_index() == 0) found = work;
  } else if (blockIdx.x == 0 && problem.epilogue == Epilogue::kActivate && problem.combine.arrivals) {
    for (int i = threadIdx.x - 32; i < problem.combine.segments(); i += C::kThreads - 32)
      problem.combine.arrivals[i] = 0;
  }
  __syncthreads();
  const Work work = found;
  if (!work.exists()) {
    // If every block left without waiting, the next kernel could overtake the previous one.
    if (problem.follows_own_launch && blockIdx.x == 0) ptx::await_previous_kernel();
    return;
  }

  typename C::Sums sums;
  multiply_tile<C>(problem, work, params.aligned, shared, sums);
  TileEpilogue<C>(problem, work, params.aligned, shared).run(sums);
}

template <typename T, Precision kPrecision, Layout kLayout, Tile kTile>
void launch_if_chosen(const Problem& problem, Tile tile, Cuda target) {
  if constexpr (is_built(kTile, sizeof(T), kPrecision, kLayout == Layout::kOuter) &&
                (kPrecision != Precision::kFp8 || kLayout == Layout::kLinear)) {
    using C = Config<T, kPrecision, kLayout, kTile>;
    if (tile != kTile) return;
    launch(target, mma_gemm_kernel<C>, C::Tiles::most_tiles(problem), C::kThreads, C::kSharedBytes,
           Params{problem, problem.aligned()});
  }
}

template <typename T, Precision kPrecision>
void run(const Problem& problem, Tile tile, Cuda target) {
  with_layout(problem, [&]<Layout kLayout> {
    launch_if_chosen<T, kPrecision, kLayout, Tile::kWide>(problem, tile, target);
    launch_if_chosen<T, kPrecision, kLayout, Tile::kSquare>(problem, tile, target);
    launch_if_chosen<T, kPrecision, kLayout, Tile::kSmall>(problem, tile, target);
    launch_if_chosen<T, kPrecision, kLayout, Tile::kWideDecode>(problem, tile, target);
    launch_if_chosen<T, kPrecision, kLayout, Tile::kDecode>(problem, tile, target);
  });
}

}  // namespace moe::gemm::sm80
