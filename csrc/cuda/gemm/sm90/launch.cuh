// The Hopper family. It takes aligned 16-bit problems.
#pragma once

#include "cuda/gemm/problem.cuh"

namespace moe::gemm::sm90 {

// Ping-pong needs tiles of one depth.
constexpr bool is_built(Tile tile, bool outer) {
  return tile == Tile::kCooperative || (tile == Tile::kPingPong && !outer);
}

inline bool takes(const Problem& problem) {
  const bool broadcast = !problem.outer() && (problem.weights.stride == 0 || problem.weights.expert_stride == 0);
  return !broadcast && problem.dtype != DType::kFloat32 && !problem.weights.scales && problem.aligned() &&
         problem.groups.num_rows > 0;
}

// Instantiated in one file for each type, so that they compile side by side.
template <typename T>
void run(const Problem& problem, Tile tile, Cuda target);

}  // namespace moe::gemm::sm90
