// The gate and its gradient. Threads share out tiles of tokens.
#include "common/gate_backward.h"
#include "common/gate_forward.h"
#include "cpu/row.h"

namespace moe {

void run(const GateParams& params, Cpu) {
  const SumColumns columns(params);
  const Tiling tiling(params.num_groups, params.group_tokens);
  std::vector<int32_t> ints(int64_t{columns.num_ints()} * tiling.count);
  std::vector<float> floats(int64_t{columns.num_floats()} * tiling.count);
  const TileSums sums = {tiling.per_group, tiling.count, ints.data(), floats.data()};

  for_each_tile(params.logits, tiling, [&](Row& row, int tile) {
    const GateParams own = params;  // a local copy, which the stores below cannot alias
    std::vector<int32_t> counters(columns.num_ints());
    RunningSums<Vec> running = {counters.data()};
    row.each([&](int i) { row.sums[i] = Vec{}; });
    row.walk(tiling, tile, [&] { gate_row(own, row, running); });

    counters[columns.tokens()] = running.tokens;
    counters[columns.picks()] = running.picks;
    for (int column = 0; column < columns.num_ints(); ++column) ints[sums.at(column, tile)] = counters[column];
    row.each([&](int i) { floats[sums.at(columns.shares(i), tile)] = sum_lanes(row.sums[i]); });
    floats[sums.at(columns.z_loss(), tile)] = sum_lanes(running.z_loss);
    floats[sums.at(columns.entropy(), tile)] = sum_lanes(running.entropy);
  });

  double balance = 0;
  for (int expert = 0; expert < columns.experts; ++expert) {
    count_choices(params, sums, Solo{}, expert, true);
    for (int group = 0; group < params.num_groups; ++group) {
      balance += summarize(params, sums, Solo{}, group, expert, true);
    }
  }
  finish_losses(params, sums, Solo{}, balance);
}

void run(const GateBackwardParams& params, Cpu) {
  const Tiling tiling(params.num_groups, params.group_tokens);
  for_each_tile(params.logits, tiling, [&](Row& row, int tile) {
    const GateBackwardParams own = params;
    row.walk(tiling, tile, [&] { gate_row_backward(own, row, tiling.group(tile)); });
  });
}

}  // namespace moe
