// A persistent block on each multiprocessor: one producer warpgroup and two consumers around a ring of stages. All
// three work out the block's tiles for themselves, and no block waits for another.
#pragma once

#include "cuda/gemm/sm90/consumer.cuh"
#include "cuda/gemm/sm90/launch.cuh"
#include "cuda/gemm/sm90/producer.cuh"

namespace moe::gemm::sm90 {

inline constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 65536 / kThreads / 8 * 8 * 3, "more would hang");

template <typename C>
__global__ void __launch_bounds__(kThreads, 1) wgmma_gemm_kernel(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    if (!C::gathers_a(params.problem)) ptx::prefetch_map(params.a);
    if (!C::gathers_b(params.problem)) ptx::prefetch_map(params.b);
    SharedMemory<C>().init_barriers(params.problem);
  }
  ptx::await_previous_kernel();
  if constexpr (C::kOuter) {
    uint16_t* const by_length = SharedMemory<C>().experts_by_length(params.problem);
    if (by_length) C::Tiles::sort_by_length(params.problem.groups, by_length);
  }
  __syncthreads();

  if (warp_index() < kWarpgroup / 32) {
    ptx::shrink_registers<kProducerRegisters>();
    Producer<C>(params).run();
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<C>(params).run();
  }
}

template <typename C>
void launch_kernel(const Problem& problem, Cuda target) {
  Params params = {.problem = problem};
  const Rows &a = problem.a, &b = problem.b;
  if (!a.gathered) encode_rows(params.a, a.data, a.width, a.width, C::kOuter ? kDepth : C::kRows);
  if (!C::kOuter) {
    encode_weights(params.b, problem.weights, problem.groups.num_experts);
  } else if (!b.gathered) {
    encode_rows(params.b, b.data, b.width, b.width, kDepth);
  }

  if (C::kEpilogue != Epilogue::kActivationGradient) {
    encode_rows(params.out, problem.out, problem.out_width(), problem.out_width(), kPieceRows);
  }
  const int parts = problem.pairs_halves() ? 2 : 1, width = problem.columns() / parts;
  for (int part = 0; C::kEpilogue == Epilogue::kActivate && problem.pre && part < parts; ++part) {
    encode_rows(params.pre[part], static_cast<uint16_t*>(problem.pre) + part * width, width, problem.columns(),
                kPieceRows);
  }

  const int blocks = std::min<int64_t>(C::Tiles::most_tiles(problem), device_info(target.device).multiprocessors);
  launch(target, wgmma_gemm_kernel<C>, blocks, kThreads, C::kSharedBytes, params);
}

template <typename T, Layout kLayout, Epilogue kEpilogue>
void launch_tile(const Problem& problem, Tile tile, Cuda target) {
  if constexpr (is_built(Tile::kPingPong, kLayout == Layout::kOuter)) {
    if (tile == Tile::kPingPong) return launch_kernel<Config<T, kLayout, Tile::kPingPong, kEpilogue>>(problem, target);
  }
  launch_kernel<Config<T, kLayout, Tile::kCooperative, kEpilogue>>(problem, target);
}

template <typename T>
void run(const Problem& problem, Tile tile, Cuda target) {
  with_layout(problem, [&]<Layout kLayout> {
    if constexpr (kLayout != Layout::kOuter) {
      if (problem.epilogue == Epilogue::kActivate)
        return launch_tile<T, kLayout, Epilogue::kActivate>(problem, tile, target);
      if (problem.epilogue == Epilogue::kActivationGradient) {
        return launch_tile<T, kLayout, Epilogue::kActivationGradient>(problem, tile, target);
      }
    }
    launch_tile<T, kLayout, Epilogue::kStore>(problem, tile, target);
  });
}

}  // namespace moe::gemm::sm90
