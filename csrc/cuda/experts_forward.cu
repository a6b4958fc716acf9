// Gather, up and activation; down; combine. For a few tokens the second launch also does the third's work.
#include "common/experts.h"
#include "cuda/gemm/problem.cuh"

namespace moe {

void run(const ExpertsForwardParams& params, Cuda target) {
  constexpr int kMostTokensCombinedInPlace = 8;
  const int d = params.down.outputs, n = params.down.inputs;
  const int64_t row_bytes = int64_t{params.groups.num_rows} * size_of(params.dtype);
  void* const activated = target.scratch.bytes(row_bytes * n);
  void* const rows = target.scratch.bytes(row_bytes * d);
  const UnpermuteParams combine = {params.dtype, d, params.map, rows, params.weights, params.y};

  gemm::Problem up = {.dtype = params.dtype,
                      .groups = params.groups,
                      .gather = gemm::Gather(params.map),
                      .a = {params.x, d, true},
                      .weights = params.up,
                      .bias = params.up_bias,
                      .out = activated,
                      .epilogue = gemm::Epilogue::kActivate,
                      .activation = params.activation,
                      .pre = params.pre};
  gemm::Problem down = {.dtype = params.dtype,
                        .groups = params.groups,
                        .a = {activated, n},
                        .weights = params.down,
                        .bias = params.down_bias,
                        .out = rows,
                        .follows_own_launch = true};

  up.few_tokens = down.few_tokens = params.map.num_tokens <= kMostTokensCombinedInPlace && params.groups.num_rows > 0;
  const auto decodes = [&](const gemm::Problem& problem) {
    return is_for_decode(gemm::choose_tile(problem, params.options, device_info(target.device)));
  };
  const bool in_place = up.few_tokens && decodes(up) && decodes(down);
  if (in_place) {
    down.combine.params = combine;
    down.combine.arrivals = target.scratch.array<int>(down.combine.segments());
    down.zero_spare_rows = true;
    up.combine = down.combine;
  }
  gemm::run(up, params.options, target);
  gemm::run(down, params.options, target);
  if (!in_place) run(combine, target);
}

}  // namespace moe
