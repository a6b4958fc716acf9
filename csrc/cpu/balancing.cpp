// Sinkhorn's iteration and quantile balancing's histogram. Threads share out tiles of tokens.
#include "common/balancing.h"

#include <numeric>

#include "cpu/row.h"

namespace moe {

void run(const SinkhornParams& params, Cpu) {
  const int64_t experts = params.logits.num_experts;
  const Tiling tiling(1, params.logits.num_tokens);
  std::vector<float> tile_sums(experts * tiling.count), sums(experts);
  std::fill_n(params.shift, experts, 0.0f);

  for (int iteration = 0; iteration < params.iterations; ++iteration) {
    for_each_tile(params.logits, tiling, [&](Row& row, int tile) {
      row.each([&](int i) { row.sums[i] = Vec{}; });
      row.walk(tiling, tile, [&] { sinkhorn_row(params.logits, row, params.shift); });
      row.each([&](int i) { tile_sums[tile * experts + i] = sum_lanes(row.sums[i]); });
    });
    std::ranges::fill(sums, 0);
    for (int tile = 0; tile < tiling.count; ++tile) {
      for (int expert = 0; expert < experts; ++expert) sums[expert] += tile_sums[tile * experts + expert];
    }
    const float total = std::accumulate(sums.begin(), sums.end(), 0.0);
    for_each_vector(experts, [&](int64_t i, auto count) {
      store(params.shift + i, load(params.shift + i, count) + sinkhorn_step(load(&sums[i], count), total, experts),
            count);
    });
  }
}

void run(const MarginHistogramParams& params, Cpu) {
  std::fill_n(params.histogram, params.logits.num_experts * params.bins, 0);
  const Tiling tiling(1, params.logits.num_tokens);
  for_each_tile(params.logits, tiling,
                [&](Row& row, int tile) { row.walk(tiling, tile, [&] { margin_histogram_row(params, row); }); });
}

}  // namespace moe
