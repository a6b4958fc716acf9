// The mma.sync family, for every card from sm_80 on. It takes any width and alignment.
#pragma once

#include "cuda/gemm/sm80/config.cuh"

namespace moe::gemm::sm80 {

// The tiles that are compiled. Each of the larger ones costs registers that blocked sums need for themselves.
constexpr bool is_built(Tile tile, int element_size, Precision precision, bool outer) {
  if (tile == Tile::kWide) return element_size == 2 && precision == Precision::kTensor;
  if (tile == Tile::kSquare) return element_size == 2 || precision == Precision::kTensor;
  if (tile == Tile::kWideDecode) return element_size == 2 && !outer;
  return tile == Tile::kSmall || (tile == Tile::kDecode && !outer);
}

inline Precision precision_of(const Problem& problem, const GemmOptions& options) {
  if (problem.weights.scales) return Precision::kFp8;
  return problem.dtype == DType::kFloat32 && !options.allow_tf32 ? Precision::kExact : Precision::kTensor;
}

// Instantiated in one file for each type, so that they compile side by side.
template <typename T, Precision kPrecision>
void run(const Problem& problem, Tile tile, Cuda target);

}  // namespace moe::gemm::sm80
